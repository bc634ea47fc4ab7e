"""Plans with random cuts, placements and orders, which no planner would choose."""

from pipecompile import Hardware, LayerCost
from pipecompile.ir.plan import HOST_ACTIONS, Task
from pipecompile.planner.problem import Partition, Problem
from pipecompile.planner.replay import replay


def random_plan(generator, layers, ranks, microbatches, saves_memory=False):
    count = generator.randint(ranks, layers)
    bounds = (0, *sorted(generator.sample(range(1, layers), count - 1)), layers)
    placement = [*range(ranks), *(generator.randrange(ranks) for _ in range(count - ranks))]
    generator.shuffle(placement)

    backward = generator.choice(["B", "BW"])
    path = [*(("F", stage) for stage in range(count)), *((backward, stage) for stage in reversed(range(count)))]
    follows = dict(zip(path, [None, *path], strict=False))
    follows |= {("W", stage): ("B", stage) for stage in range(count) if backward == "B"}
    done = dict.fromkeys(follows, 0) | {None: microbatches}
    orders = [[] for _ in range(ranks)]
    while ready := [step for step, before in follows.items() if done[step] < done[before]]:
        step = generator.choice(ready)
        orders[placement[step[1]]].append(Task(*step, done[step]))
        done[step] += 1

    costs = tuple(LayerCost(*(generator.choice([0, 1, 2.5]) for _ in range(3))) for _ in range(layers))
    problem, recomputed = Problem(costs, (Hardware(),) * ranks, microbatches), ()
    if saves_memory:
        recomputed = [generator.randrange(3) for _ in range(layers)]
        for order in orders:
            offload_some(generator, order, backward)
    return replay(problem, Partition(bounds, tuple(placement)), orders, "auto", recomputed)


def offload_some(generator, order, backward):
    for task in [task for task in order if task.kind == "F" and generator.random() < 0.6]:
        places = range(order.index(task) + 1, order.index(task._replace(kind=backward)) + 1)
        for place, action in zip(sorted(generator.choices(places, k=3), reverse=True), HOST_ACTIONS[::-1], strict=True):
            order.insert(place, task._replace(kind=action))
