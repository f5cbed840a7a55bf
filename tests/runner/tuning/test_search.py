import math
import random

from runner.core.schedules import Knobs
from runner.tuning.search import Search


def knobs():
    made = Knobs()
    for name in "abc":
        made(name, 0, range(5))
    return made


def test_the_search_finds_the_best_config_despite_noise_in_a_quarter_of_the_trials():
    def gain(config):
        settings = knobs().settings(config)
        return math.exp(
            0.3 - 0.05 * sum(abs(settings[name] - best) for name, best in zip("abc", (3, 1, 2), strict=True))
        )

    search, gains, noise = Search(knobs()), {}, random.Random(0)
    while len(gains) < len(search.configs) // 4:
        gains |= {config: gain(config) * noise.gauss(1, 0.01) for config, _ in search.proposals(gains, 2)}
    assert dict(search.ranking(gains)[0]) == {"a": 3, "b": 1, "c": 2}


def test_the_cost_model_orders_the_first_trials():
    estimated = knobs()
    estimated.cost = lambda settings: 1 + abs(settings["a"] - 4) + settings["b"] + abs(settings["c"] - 1)
    assert dict(Search(estimated).proposals({}, 1)[0][0]) == {"a": 4, "c": 1}


def test_each_config_is_proposed_once_and_failed_or_unknown_ones_are_never_ranked():
    search, gains = Search(knobs()), {(("z", 9),): 5.0}
    while proposals := search.proposals(gains, 40):
        assert gains.keys().isdisjoint(dict(proposals))
        gains |= dict.fromkeys(dict(proposals))
    assert (len(gains), search.ranking(gains)) == (125, [])
