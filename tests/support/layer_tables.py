"""Tables of layer costs and hardware for the planner's tests."""

from pipecompile import Hardware, LayerCost, plan_layers
from tests.support.plan_validator import validate

UNIT = LayerCost(1, 1, 1, saved_bytes=2, kept_bytes=1)


def plan(layers, gpus, microbatches, **options):
    """`plan_layers`, with its result checked by the independent validator."""
    result = plan_layers(layers, gpus, microbatches, **options)
    validate(result, layers, gpus, microbatches, **options)
    return result


def random_layers(generator, count):
    """Some times are zero, and some layers keep more for W than they saved."""
    return [
        LayerCost(
            *(generator.choice([0, generator.expovariate(1), generator.random()]) for _ in range(3)),
            *(generator.randrange(top) for top in (9, 6, 3, 9)),
        )
        for _ in range(count)
    ]


def random_hardware(generator, gpus):
    return [
        Hardware(
            link_latency=generator.random() / 4,
            link_bandwidth=generator.uniform(2, 20),
            speed=generator.choice([1, 2]),
            task_overhead=0.02,
            message_overhead=generator.random() / 10,
        )
        for _ in range(gpus)
    ]
