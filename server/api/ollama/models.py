"""/api/tags, /api/show, /api/ps and /api/version."""

import hashlib
import json
import time

from fastapi import APIRouter, Request, Response

from paceline import __version__
from paceline.config.gguf.summary import file_type, parameter_count
from paceline.server.api.ollama.common import NamedBody, timestamp
from paceline.server.api.relay import Json
from paceline.server.api.transport import JsonRoute, chat_of, json_response
from paceline.server.pool import Pool, Served
from paceline.server.pool.entry import Entry

router = APIRouter(route_class=JsonRoute, tags=["Ollama"])

_API_VERSION = "0.13.0"  # clients switch features on by it: this one has thinking, logprobs and calls' ids
_NEVER_S = 100 * 365 * 86_400


def _entry(pool: Pool, served: Served) -> Entry:
    return pool.catalog.entries[served.model_id]


def _parameters(entry: Entry) -> int:
    """Close, for a quantised checkpoint: a few of its layers may have more bits than the rest."""
    if gguf := entry.checkpoint.gguf:
        return parameter_count(gguf.header)
    tensors, bits = entry.checkpoint.tensors, entry.checkpoint.quantized_bits
    packed = {t.name.removesuffix("scales") + "weight" for t in tensors if t.name.endswith(".scales")}
    own = (tensor for tensor in tensors if not tensor.name.endswith((".scales", ".biases")))
    return sum(t.size * 8 // bits if bits and t.name in packed else t.values for t in own)


def _details(entry: Entry) -> Json:
    family, count = str(entry.checkpoint.config.get("model_type")), _parameters(entry)
    bits = entry.checkpoint.quantized_bits or entry.options.quantize
    level = f"Q{bits}" if bits else f"F{entry.checkpoint.bits or 16}"
    if gguf := entry.checkpoint.gguf:
        family, level = gguf.header.architecture, file_type(gguf.header)
    return {
        "parent_model": "",
        "format": "gguf" if gguf else "safetensors",
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M",
        "quantization_level": level,
    }


def _modelfile_parameters(served: Served) -> str:
    plain = (
        pair for pair in served.defaults if pair[1] is not None and pair[0] not in ("system_prompt", "stop")
    )
    stops = (("stop", json.dumps(stop, ensure_ascii=False)) for stop in served.defaults.stop or ())
    return "\n".join(f"{key} {value}" for key, value in (*plain, *stops))


def _listed(pool: Pool, served: Served) -> Json:
    entry = _entry(pool, served)
    return {
        "name": served.name,
        "model": served.name,
        "modified_at": timestamp(served.created),
        "size": entry.checkpoint.size,
        "digest": hashlib.sha256(f"{served.name}@{served.created}".encode()).hexdigest(),
        "details": _details(entry),
    }


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def heartbeat() -> Response:
    """Ollama's own command asks for this before anything else."""
    return Response("Paceline is running. Its dashboard is at /admin.\n", media_type="text/plain")


@router.get("/api/version")
async def ollama_version() -> dict[str, str]:
    """`version` is that of Ollama's API, and `paceline` is ours."""
    return {"version": _API_VERSION, "paceline": __version__}


@router.get("/api/tags")
async def ollama_tags(http: Request) -> Response:
    pool = chat_of(http).pool
    return json_response({"models": [_listed(pool, served) for served in pool.listing()]})


@router.get("/api/ps")
async def ollama_ps(http: Request) -> Response:
    pool, models = chat_of(http).pool, []
    for slot in pool.slots():
        if slot.reserved:
            served, ready = pool.resolve(slot.id), slot.supervisor.ready
            idle_s = 0 if slot.leases else time.monotonic() - slot.used
            left_s = _NEVER_S if slot.pinned or not slot.idle_unload_s else slot.idle_unload_s - idle_s
            running = {
                "size": slot.reserved,
                "size_vram": slot.reserved if ready and "cpu" not in ready.backend else 0,
                "expires_at": timestamp(time.time() + min(left_s, _NEVER_S)),
                "context_length": served.max_context,
            }
            models.append(_listed(pool, served) | running)
    return json_response({"models": models})


@router.post("/api/show")
async def ollama_show(http: Request, body: NamedBody) -> Response:
    chat, served = chat_of(http), body.served(http)
    entry, model = _entry(chat.pool, served), await chat.model(served.name)
    details, checkpoint = _details(entry), entry.checkpoint
    ready = chat.pool.slot(served.name).supervisor.ready  # a worker may find what the files do not show
    chats = served.task == "chat"
    able = {
        "embedding": served.task == "embedding",
        "completion": chats,
        "tools": chats and model.template is not None,
        "thinking": served.thinks,
        "vision": model.takes_images and chats and (not ready or ready.image_token is not None),
    }
    family = details["family"]
    reply = {
        "modified_at": timestamp(served.created),
        "template": model.template.source if model.template else "",
        "parameters": _modelfile_parameters(served),
        **({"system": system} if (system := served.defaults.system_prompt) else {}),
        "details": details,
        "capabilities": [name for name, has in able.items() if has],
        "model_info": {
            "general.architecture": family,
            "general.basename": served.name,
            "general.parameter_count": _parameters(entry),
            f"{family}.context_length": served.max_context,
            f"{family}.embedding_length": checkpoint.number("hidden_size"),
            f"{family}.block_count": checkpoint.number("num_hidden_layers"),
        },
    }
    return json_response(reply)
