"""Time training steps on padded, packed and long rows, under torchrun."""

import copy
import statistics
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn import functional as F

import pipecompile
from benchmarks.contenders import WARM_UP_STEPS, fully_sharded, say, timed, times_in_turns, wait_for_gradients
from benchmarks.tokens import batches
from benchmarks.workloads import token_loss

TARGETS = {"padded": 1.6, "packed": 0.85, "long": 0.75}
CONTENDERS = ["ideal", "fsdp2", "pipelining", "ours"]
PEER_MICROBATCHES = 8


class Step(NamedTuple):
    """One step's batch, and the parts of it that this rank runs where the work is shared by hand."""

    batch: dict
    ideal: list[dict]
    sharded: dict | None = None


class Contender:
    """Each call of `step` takes the next batch."""

    def __init__(self, steps):
        self.pending, self.losses = iter(steps), []

    def step(self):
        self.losses.append(self.run(next(self.pending)))

    def whole_losses(self):
        """The ranks' parts, added up."""
        losses = torch.tensor([float(loss) for loss in self.losses], dtype=torch.float64)
        dist.all_reduce(losses)
        return losses.tolist()


class Ideal(Contender):
    """The eager model on this rank's parts of the batch, with no transfers."""

    def __init__(self, model, steps, device, copies):
        """So many ranks run each part."""
        super().__init__(steps)
        self.model, self.device, self.copies = copy.deepcopy(model).to(device), device, copies

    def run(self, step):
        self.model.zero_grad()
        total, count = 0, batches.label_count(step.batch)
        for part in step.ideal:
            loss = self.model(**on(self.device, part), num_items_in_batch=count).loss
            loss.backward()
            total += loss.detach()
        return total / self.copies

    def gradients(self):
        gradients = {name: parameter.grad / self.copies for name, parameter in self.model.named_parameters()}
        for gradient in gradients.values():
            dist.all_reduce(gradient)
        return gradients


class Sharded(Contender):
    """FSDP2, with a group for each layer."""

    def __init__(self, model, steps, device):
        super().__init__(steps)
        model = copy.deepcopy(model).to(device)
        self.model, self.device = fully_sharded(model, model.model.layers, device), device

    def run(self, step):
        self.model.zero_grad()
        loss = self.model(**on(self.device, step.sharded), num_items_in_batch=batches.label_count(step.batch)).loss
        (loss * dist.get_world_size()).backward()  # FSDP2 averages the ranks' gradients
        return loss.detach()


class Skipped(nn.Module):
    def forward(self, hidden, *arguments, **keywords):
        return hidden


class PeerStage(nn.Module):
    """A stock decoder without the layers of the other stages."""

    def __init__(self, model, layers, is_first, is_last):
        super().__init__()
        self.model, self.is_first, self.is_last = copy.deepcopy(model), is_first, is_last
        decoder = self.model.model
        for index in set(range(len(decoder.layers))).difference(layers):
            decoder.layers[index] = Skipped()
        if not is_last:
            decoder.norm = Skipped()

    def forward(self, x, attention_mask):
        inputs = {"input_ids" if self.is_first else "inputs_embeds": x, "attention_mask": attention_mask}
        return self.model(**inputs).logits if self.is_last else self.model.model(**inputs).last_hidden_state


class Peer(Contender):
    """torch.distributed.pipelining's 1F1B, cut where the stages have the most even numbers of multiplied weights.

    Its stages have fixed shapes, so each step makes them anew. They are told their shapes, which spares a trial run.
    """

    def __init__(self, model, steps, device):
        super().__init__(steps)
        self.device, self.config, rank, ranks = device, model.config, dist.get_rank(), dist.get_world_size()
        layers = len(model.model.layers)
        head = model.lm_head.weight.numel() / sum(weight.numel() for weight in model.model.layers[0].parameters())
        cuts = [min(round((layers + head) * stage / ranks), layers) for stage in range(ranks)] + [layers]
        self.module = PeerStage(model, range(*cuts[rank : rank + 2]), rank == 0, rank == ranks - 1).to(device)

    def run(self, step):
        module, batch, count = self.module, on(self.device, step.batch), batches.label_count(step.batch)
        module.zero_grad()
        tokens = batch["input_ids"].chunk(PEER_MICROBATCHES)[0]

        def activations(width):
            return torch.empty(*tokens.shape, width, device="meta", requires_grad=True)

        stage = pipelining.PipelineStage(
            module,
            dist.get_rank(),
            dist.get_world_size(),
            self.device,
            input_args=tokens if module.is_first else activations(self.config.hidden_size),
            output_args=activations(self.config.vocab_size if module.is_last else self.config.hidden_size),
        )

        def loss(logits, labels):
            return token_loss(logits, labels, reduction="sum") / count

        losses, labels = [], F.pad(batch["labels"][:, 1:], (0, 1), value=batches.IGNORED)
        pipelining.Schedule1F1B(stage, PEER_MICROBATCHES, loss_fn=loss, scale_grads=False).step(
            *[batch["input_ids"]] if module.is_first else [],
            attention_mask=batch["attention_mask"],
            target=labels if module.is_last else None,
            losses=losses,
            return_outputs=False,
        )
        return sum(part.detach() for part in losses)


class Ours(Contender):
    def __init__(self, model, steps, device):
        super().__init__(steps)
        self.pipe = pipecompile.compile(copy.deepcopy(model), gpus=dist.get_world_size(), device=device.type)
        self.traces = []

    def run(self, step):
        self.pipe.zero_grad()
        loss = self.pipe.step(**step.batch)
        wait_for_gradients(self.pipe)
        self.traces.append(self.pipe._compiler.traces)
        return loss

    def whole_losses(self):
        return [float(loss) for loss in self.losses]


def on(device, batch):
    return {name: tensor.to(device) for name, tensor in batch.items()}


def mean_timed(contender, device):
    """The ranks' mean time, as if the work were shared perfectly."""
    return timed(contender, device, dist.ReduceOp.SUM) / dist.get_world_size()


def compare(title, steps, device, args, unable, ideal_timer=timed, copies=1):
    """Prints the figures, and returns our speed against the ideal. `unable` says who cannot run, and why."""
    model = batches.stock_model(args)
    contenders = {"ideal": Ideal(model, steps, device, copies)}
    for who, kind in {"fsdp2": Sharded, "pipelining": Peer, "ours": Ours}.items():
        if who == "ours" or (who in args.peers and who not in unable):
            contenders[who] = kind(model, steps, device)
    timers = {who: partial(timed, contender, device) for who, contender in contenders.items()}
    timers["ideal"] = lambda: ideal_timer(contenders["ideal"], device) / copies
    times = {who: seconds[WARM_UP_STEPS:] for who, seconds in times_in_turns(timers, len(steps)).items()}

    expected, ours = contenders["ideal"].whole_losses(), contenders["ours"]
    for who, contender in contenders.items():
        batches.check_losses(who, contender.whole_losses(), expected)
    check_last_gradients(ours.pipe.gradients(), contenders["ideal"].gradients())

    say(f"\n{title:26}{'s per step':>12}{'speed':>9}{'median':>9}{'ours against it':>18}")
    for who in CONTENDERS:
        if who in times:
            median = statistics.median(ideal / own for ideal, own in zip(times["ideal"], times[who], strict=True))
            speed, lead = sum(times["ideal"]) / sum(times[who]), sum(times[who]) / sum(times["ours"])
            say(f"  {who:24}{statistics.mean(times[who]):12.3f}{speed:8.2f}x{median:8.2f}x{lead:17.2f}x")
        elif who in args.peers:
            say(f"  {who:24}cannot run: {unable[who]}")
    plan, new_traces = ours.pipe.plan, ours.traces[-1] - ours.traces[WARM_UP_STEPS - 1]
    say(
        f"  ours has {len(plan.stages)} stages, {plan.microbatches} micro-batches and {new_traces} traces after warm-up"
    )
    ours.pipe.close()
    return sum(times["ideal"]) / sum(times["ours"])


def check_last_gradients(gradients, expected):
    whole = torch.stack([gradient.norm() for gradient in expected.values()]).norm()
    for name, eager in expected.items():
        error = float((gradients[name].to(eager.device) - eager).norm() / (eager.norm() + 1e-4 * whole))
        if not error <= 1e-4:
            raise SystemExit(f"ours: the gradient of {name} differs from eager's by {error:.1e}")


def meets_target(part, speed, meaning=""):
    say(f"\n{part}: {speed:.2f}x the ideal{meaning}; the target is {TARGETS[part]}x")
    return speed >= TARGETS[part]


def padded(device, args):
    speeds = []
    for data_set in args.data:
        steps = []
        for index in range(WARM_UP_STEPS + args.steps):
            batch = batches.padded(batches.documents(data_set, index, args), args.side)
            share = {name: tensor.tensor_split(args.ranks)[dist.get_rank()] for name, tensor in batch.items()}
            steps.append(Step(batch, [share], share))
        unable = {"pipelining": f"it needs {PEER_MICROBATCHES} equal micro-batches"}
        unable = unable if args.rows % PEER_MICROBATCHES else {}
        speeds.append(compare(f"padded, {data_set}", steps, device, args, unable))
    return meets_target("padded", statistics.geometric_mean(speeds), ", as a geometric mean")


def packed(device, args):
    speeds = []
    for data_set in args.data:
        steps = []
        for index in range(WARM_UP_STEPS + args.steps):
            examples = batches.documents(data_set, index, args)
            share = examples[dist.get_rank() :: args.ranks]
            steps.append(Step(batches.packed(examples), list(map(batches.alone, share)), batches.packed(share)))
        unable = {"pipelining": "one row is one micro-batch"}
        speeds.append(compare(f"packed, {data_set}", steps, device, args, unable, mean_timed))
    return meets_target("packed", min(speeds), ", on the slower data set")


def long(device, args):
    rows = [batches.alone(batches.long_document(index, args.length)) for index in range(WARM_UP_STEPS + args.steps)]
    steps = [Step(row, [row]) for row in rows]
    unable = {"fsdp2": "each rank needs a row of its own", "pipelining": "one row is one micro-batch"}
    speed = compare(f"one row of {args.length}", steps, device, args, unable, mean_timed, copies=args.ranks)
    return meets_target("long", speed)


PARTS = {"padded": padded, "packed": packed, "long": long}
