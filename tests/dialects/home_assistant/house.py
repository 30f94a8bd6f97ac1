"""Runs in Home Assistant's own Python: a house of four lights, the real config flows, and spoken commands.

Home Assistant's web server is never bound, no discovery is loaded, and only loopback can be reached.
"""

import asyncio
import logging
import sys
import time
from unittest.mock import patch

from homeassistant import auth, bootstrap, config_entries, core, loader
from homeassistant.components import conversation, light
from homeassistant.components.homeassistant.exposed_entities import async_expose_entity
from homeassistant.helpers import area_registry, chat_session, entity_registry
from homeassistant.setup import async_setup_component

AREAS = {
    "Kitchen light": "Kitchen",
    "Bedroom lamp": "Bedroom",
    "Desk lamp": "Office",
    "Porch light": "Porch",
}
# The words, the light that they mean, and whether it should end up on.
COMMANDS = [
    ("Turn on the kitchen light", "Kitchen light", True),
    ("Turn off the bedroom lamp", "Bedroom lamp", False),
    ("Switch on the desk lamp", "Desk lamp", True),
    ("Switch the porch light off", "Porch light", False),
    ("Please turn the bedroom lamp on", "Bedroom lamp", True),
    ("Can you turn off the kitchen light?", "Kitchen light", False),
    ("Turn on the light in the office", "Desk lamp", True),
    ("Porch light on", "Porch light", True),
    ("I'm done working, turn off the desk lamp", "Desk lamp", False),
    ("It's too dark in the kitchen", "Kitchen light", True),
]


class Lamp(light.LightEntity):
    _attr_should_poll = False
    _attr_color_mode = light.ColorMode.ONOFF
    _attr_supported_color_modes = frozenset({light.ColorMode.ONOFF})

    def __init__(self, name):
        self._attr_name = self._attr_unique_id = name
        self._attr_is_on = False

    def put(self, on):
        self._attr_is_on = on
        self.async_write_ha_state()

    async def async_turn_on(self, **_):
        self.put(True)

    async def async_turn_off(self, **_):
        self.put(False)


def loopback_only(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1", "::1", "localhost"):
        raise OSError(f"This check reaches only loopback, not {host}")


async def build(folder):
    hass = core.HomeAssistant(folder)
    hass.config.skip_pip = True
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await loader.async_get_custom_components(hass)
    await bootstrap.async_load_base_functionality(hass)
    hass.auth = await auth.auth_manager_from_config(hass, [], [])
    for domain in ("homeassistant", "conversation", "light"):
        assert await async_setup_component(hass, domain, {}), f"{domain} cannot be set up"
    hass.set_state(core.CoreState.running)

    lamps = {name: Lamp(name) for name in AREAS}
    await hass.data[light.DATA_COMPONENT].async_add_entities(lamps.values())
    for name, lamp in lamps.items():
        area = area_registry.async_get(hass).async_create(AREAS[name])
        entity_registry.async_get(hass).async_update_entity(lamp.entity_id, area_id=area.id)
        async_expose_entity(hass, conversation.DOMAIN, lamp.entity_id, True)
    return hass, lamps


async def fill_in(manager, handler, *forms):
    step = await manager.async_init(handler, context={"source": config_entries.SOURCE_USER})
    for form in forms:
        step = await manager.async_configure(step["flow_id"], form)
        assert not step.get("errors"), f"{handler}: {step['errors']}"
    assert step["type"] == "create_entry", f"{handler}: {step}"
    return step.get("result")


async def add_llama_cpp(hass, url, key, model):
    forms = {"base_url": f"{url}/v1", "api_key": key}, {"chat_model": model}
    entry = await fill_in(hass.config_entries.flow, "llama_cpp", *forms)
    assert entry.data["streaming"], "the streamed probe failed"
    return entry


async def add_ollama(hass, url, key, model):
    entry = await fill_in(hass.config_entries.flow, "ollama", {"url": url, "api_key": key})
    await hass.async_block_till_done()
    form = {"name": "Paceline", "model": model, "llm_hass_api": ["assist"]}
    await fill_in(hass.config_entries.subentries, (entry.entry_id, "conversation"), form)
    return entry


async def obeys(hass, lamps, agent, words, name, on):
    """Every light starts in the other state. The command is right if its own light changes, and no other."""
    for lamp in lamps.values():
        lamp.put(not on)
    began, context = time.monotonic(), core.Context()
    result = await conversation.async_converse(hass, words, None, context, agent_id=agent)
    seconds = time.monotonic() - began
    changed = [
        other for other, lamp in lamps.items() if (hass.states.get(lamp.entity_id).state == "on") == on
    ]
    with (
        chat_session.async_get_chat_session(hass, result.conversation_id, context=context) as session,
        conversation.async_get_chat_log(hass, session) as log,
    ):
        calls = [call for content in log.content for call in getattr(content, "tool_calls", None) or ()]
    speech = result.response.speech.get("plain", {}).get("speech", "")
    print(f"{'right' if changed == [name] else 'WRONG'} {seconds:5.1f} s  {words}")
    print(*(f"{'':15}{call.tool_name} {call.tool_args}\n" for call in calls[:3]), sep="", end="")
    print(f"{'':15}changed {changed}, said {speech[:120]!r}", flush=True)
    return changed == [name]


async def main(url, key, model, count, folder):
    hass, lamps = await build(folder)
    scores = {}
    try:
        for add in (add_llama_cpp, add_ollama):
            entry = await add(hass, url, key, model)
            await hass.async_block_till_done()
            (agent,) = entity_registry.async_entries_for_config_entry(
                entity_registry.async_get(hass), entry.entry_id
            )
            print(f"\n{entry.domain}, on {model}:")
            results = [await obeys(hass, lamps, agent.entity_id, *each) for each in COMMANDS[: int(count)]]
            scores[entry.domain] = sum(results)
    finally:
        await hass.async_stop(force=True)
    print("\n" + "\n".join(f"{name}: {right} of {count} right" for name, right in scores.items()))
    return 0 if all(scores.values()) else 1


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    logging.getLogger("asyncio").disabled = True  # at exit, it complains of streams that the client left open
    sys.addaudithook(loopback_only)
    with (
        patch("homeassistant.components.network.util.async_get_source_ip", return_value="127.0.0.1"),
        patch("homeassistant.components.http.server.HomeAssistantHTTP.async_bind"),
    ):
        sys.exit(asyncio.run(main(*sys.argv[1:])))
