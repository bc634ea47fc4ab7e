"""Time a model in place, alone and under trainers, against `pipe.step` on the same batches."""

import gc
import statistics
import tempfile

import datasets
import torch
import transformers
import trl

import pipecompile
from benchmarks.contenders import WARM_UP_STEPS
from benchmarks.in_place import TARGETS, Turns
from benchmarks.tokens import batches
from tests.support.trainers import tokenizer

CONTENDERS = {"loop": "loop", "trainer": "trainer", "sft": "sft", "sft_packing": "sft"}
"""Each with the name of its target."""
INPUTS = ("input_ids", "attention_mask", "position_ids", "labels")


def adamw(model):
    """It does all its work and changes no weight, so that each loss can be compared with the eager model's."""
    return torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)


class Record:
    """What a contender did in each iteration."""

    def __init__(self):
        self.batches, self.losses, self.traces = [], [], []

    def add(self, batch, loss, pipe):
        self.batches.append(batch)
        self.losses.append(loss.detach())
        self.traces.append(pipe._compiler.traces)

    @property
    def new_traces(self):
        return self.traces[-1] - self.traces[WARM_UP_STEPS - 1]


class StepLoop:
    """Each call trains on the contender's latest batch."""

    def __init__(self, contender, args):
        model = batches.stock_model(args)
        self.pipe, self.contender, self.record = pipecompile.compile(model, **options(args)), contender, Record()
        self.optimizer = self.pipe.optimizer(adamw(model))

    def __call__(self):
        batch = self.contender.batches[-1]
        loss = self.pipe.step(**batch)
        loss.item()
        self.pipe.clip_grad_norm_(1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.record.add(batch, loss, self.pipe)


def options(args):
    return {"gpus": args.ranks, "device": args.device}


def own_loop(record, turns, args):
    pipe = pipecompile.compile(model := batches.stock_model(args), inplace=True, **options(args))
    optimizer = adamw(model)
    for step in range(WARM_UP_STEPS + args.steps):
        batch = batches.padded(batches.documents(args.data[0], step, args), args.side)
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        loss.item()
        record.add(batch, loss, pipe)
        turns.on_step_end()
    return pipe


def under_trainer(name, record, turns, args):
    steps = WARM_UP_STEPS + args.steps
    examples = [example for step in range(steps) for example in batches.documents(args.data[0], step, args)]
    data = datasets.Dataset.from_list(
        [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in examples]
    )
    settings = {"per_device_train_batch_size": args.rows}
    if name == "trainer":
        kind, config = transformers.Trainer, transformers.TrainingArguments
        words = tokenizer()
        words.padding_side = args.side
        extras = {"data_collator": transformers.DataCollatorForSeq2Seq(words)}
    else:
        kind, config, extras = trl.SFTTrainer, trl.SFTConfig, {"processing_class": tokenizer()}
        settings["max_length"] = args.longest
    if name == "sft_packing":
        settings = {"per_device_train_batch_size": 1, "packing": True, "max_length": args.length}

    class Recording(pipecompile.pipelined(kind, **options(args))):
        def training_step(self, model, inputs, *rest):
            batch = {name: inputs[name] for name in INPUTS if name in inputs}
            loss = super().training_step(model, inputs, *rest)
            record.add(batch, loss, self.pipeline)
            return loss

    with tempfile.TemporaryDirectory() as folder:
        arguments = config(
            folder,
            max_steps=steps,
            learning_rate=0.0,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **settings,
        )
        trainer = Recording(batches.stock_model(args), arguments, train_dataset=data, callbacks=[turns], **extras)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer.pipeline


def meets_target(name, args):
    record = Record()
    baseline = StepLoop(record, args)
    turns = Turns(baseline)
    pipe = own_loop(record, turns, args) if name == "loop" else under_trainer(name, record, turns, args)
    turns.close()
    pipe.close()
    baseline.pipe.close()

    model = batches.stock_model(args)
    with torch.no_grad():
        expected = [float(model(**{key: value.cpu() for key, value in batch.items()}).loss) for batch in record.batches]
    batches.check_losses(name, map(float, record.losses), expected)
    batches.check_losses("pipe.step", map(float, baseline.record.losses), expected)

    ratios, target = turns.ratios[WARM_UP_STEPS:], TARGETS[CONTENDERS[name]]
    print(
        f"{name}: {statistics.median(ratios):.2f}x pipe.step ({min(ratios):.2f} to {max(ratios):.2f}); the target is "
        f"{target}x\n    {statistics.median(turns.seconds[WARM_UP_STEPS:]):.2f} s per iteration; {record.traces[-1]} "
        f"traces, {record.new_traces} of them after warm-up (pipe.step: {baseline.record.new_traces})",
        flush=True,
    )
    return statistics.median(ratios) >= target and record.new_traces == 0


def trainers(args):
    torch.set_num_threads(args.ranks)
    results = []
    for name in args.trainers:
        results.append(meets_target(name, args))
        gc.collect()
    return all(results)
