"""One draft from two: a drafter's and lookup's, taking at each position the token more likely to be right.

Where they agree, each makes the other surer. Where one ends or loses its way the other goes on, and lookup
searches again from every token that the drafter put in.
"""

from collections.abc import Callable, Sequence

from paceline.engines.governor.policy import LOOKUP, Draft, Follow

Rates = Callable[[Draft, int], float]  # the chance that a token is right, if all before it were

# Who proposed a token, so that acceptance is learnt apart for each. After a token that was not its own,
# a drafter is guessing for another text.
BOTH, DRAFTER, LOOKUP_ALONE, DRAFTER_ASTRAY = range(4)
_SAME_MISTAKE = 0.4  # the chance that two wrong tokens are the same one
_ASTRAY = 0.6  # of a drafter's chance
_HOPELESS = 0.15  # no machine verifies a token for less
_SEARCHES = 4  # in a round


def _together(one: float, other: float) -> float:
    both = one * other
    return both / (both + (1 - one) * (1 - other) * _SAME_MISTAKE + 1e-9)


def _against(one: float, other: float) -> float:
    own = one * (1 - other)
    return own / (own + (1 - one) * (other + (1 - other) * (1 - _SAME_MISTAKE)) + 1e-9)


def splice(drafted: Draft, found: Draft | None, follow: Follow, rates: Rates, most: int) -> Draft:
    """`found` is what `follow` gives for no tokens."""
    tokens: list[int] = []
    chances: list[float] = []
    groups: list[int] = []
    own: Sequence[int] = drafted.tokens[: drafted.usable]
    assumed = [*drafted.lead, *own[len(drafted.lead) :]]
    alive, start, searches, astray, lost = 1.0, 0, 0, False, False
    while (at := len(tokens)) < most and alive > _HOPELESS:
        if lost and searches < _SEARCHES:
            found, start, searches, lost = follow(tokens), at, searches + 1, False
        offers = []
        if at < len(own):
            group = DRAFTER_ASTRAY if astray else DRAFTER
            offers.append((rates(drafted, at) * (_ASTRAY if astray else 1), own[at], group))
        if found and not lost and at - start < min(len(found.tokens), found.usable):
            offers.append((rates(found, at - start), found.tokens[at - start], LOOKUP_ALONE))
        if not offers:
            break
        (chance, token, group), (rival, other, _) = max(offers), min(offers)
        if len(offers) > 1 and token == other:
            chance, group = _together(chance, rival), BOTH
        elif len(offers) > 1:
            chance = _against(chance, rival)
        astray |= assumed[at : at + 1] != [token]
        lost |= group in (DRAFTER, DRAFTER_ASTRAY)
        tokens.append(token)
        chances.append(chance)
        groups.append(group)
        alive *= chance
    return Draft(drafted.source, tokens, chances, groups=groups)


def credit(draft: Draft, width: int) -> str:
    """Whose its first tokens are, for the statistics."""
    groups = {*draft.groups[:width]}
    if LOOKUP_ALONE not in groups:
        return draft.source
    return draft.record if groups & {DRAFTER, DRAFTER_ASTRAY} else LOOKUP
