"""Which nodes a worker gets after trouble."""

import asyncio

import pytest

from paceline.config.settings import Recovery, Settings
from paceline.server.pool.catalog import Catalog
from paceline.server.pool.crew import Crew, Missing
from paceline.server.pool.nodes import Nodes, Sighting

GIB = 2**30


@pytest.fixture
def nodes(monkeypatch):
    monkeypatch.setattr(Nodes, "_ask", lambda self, address, _: self.answers[address])
    nodes = Nodes(Settings(node=["a:1", "b:1"]))
    nodes.answers = {one: Sighting(one, memory_bytes=4 * GIB, free_bytes=4 * GIB) for one in nodes.addresses}
    nodes.survey()
    return nodes


def crew_for(model, nodes):
    """It needs two machines of the three."""
    settings = Settings(model=str(model), prefix_cache_bytes=5 * GIB, max_context=1024)
    [entry] = Catalog(settings, 4 * GIB, nodes=nodes).entries.values()
    crew = Crew(nodes, Recovery(node_wait_s=0))
    return crew, lambda: [one.address for one in asyncio.run(crew.gather(entry, entry.plan, bool)).nodes]


def test_a_node_that_cannot_do_its_part_is_left_out_while_it_can_be_spared(tiny, nodes):
    crew, gather = crew_for(tiny.llama, nodes)
    assert gather() == ["a:1", "b:1"] and not crew.tries_again("on the node a:1, there is no model")
    crew.worked()
    assert crew.tries_again("on the node a:1, there is no model") and gather() == ["b:1"]
    assert "there is no model" in crew.absent[0].trouble and crew.is_back({"a:1"}) == []
    nodes.answers["b:1"] = Sighting("b:1", "cannot be reached")
    assert gather() == ["a:1"] and not crew.tries_again("on the node a:1, there is no model")


def test_machines_that_have_the_memory_but_no_cut_wait_for_one_more(tiny, nodes):
    crew, gather = crew_for(tiny.llama, nodes)
    crew.worked()
    present, nodes.answers["b:1"] = nodes.answers["b:1"], Sighting("b:1", "cannot be reached")
    assert gather() == ["a:1"] and crew.tries_again("its layers cannot be shared out")
    with pytest.raises(Missing, match="the node b:1 cannot be reached"):
        gather()
    nodes.answers["b:1"] = present
    assert gather() == ["a:1", "b:1"]


def test_learning_does_not_make_a_model_that_fits_here_need_a_node(tiny, nodes):
    [plain] = Catalog(Settings(model=str(tiny.llama), max_context=1024), GIB).entries.values()
    settings = Settings(model=str(tiny.llama), max_context=1024, learn=True)
    [entry] = Catalog(settings, plain.plan.least + 2**20, nodes=nodes).entries.values()
    assert entry.plan.spread is None
