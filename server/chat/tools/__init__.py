"""Tool calls: their formats, the parsers that read them and the grammars that guarantee them."""
