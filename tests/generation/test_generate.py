"""Generation gives eager's tokens and logits, and the cache stays on the ranks."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import pipecompile
from pipecompile.generation import decoder
from tests.support import image_text
from tests.support.generation import OPTIONS, assert_generates_as, compiled, prompts, tiny
from tests.support.in_place import count_commands
from tests.support.launching import run, torchrun

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def several_microbatches(monkeypatch):
    """Even for a few tokens, and more for a prompt."""
    monkeypatch.setattr(decoder, "TOKENS_PER_READ", {"cpu": 1, "cuda": 1})


@pytest.fixture
def fetches(monkeypatch):
    return count_commands(monkeypatch, "kept_output")


def traces(pipe):
    return pipe._compiler.traces


def kept_on_ranks(pipe):
    return sum(pipe._session.commands.call(lambda rank: sum(map(len, rank._kept.values())), lambda rank: ()))


def labelled(rows=4):
    tokens = prompts(rows, 7, padded=False)["input_ids"]
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.models
def test_one_trace_serves_every_step_and_way_of_decoding(fetches, monkeypatch):
    reference, pipe = compiled(tiny())
    assert_generates_as(reference, pipe)
    assert traces(pipe) == 3  # for the plan, the prompt and the steps
    stores = count_commands(monkeypatch, "store")
    assert_generates_as(reference, pipe, prompts(5, 9), max_new_tokens=12)
    ours, theirs = assert_generates_as(reference, pipe, do_sample=True, num_return_sequences=2, output_scores=True)
    torch.testing.assert_close(ours.scores, theirs.scores, rtol=1e-3, atol=1e-4)
    ours, theirs = assert_generates_as(reference, pipe, num_beams=3, output_scores=True)
    torch.testing.assert_close(ours.sequences_scores, theirs.sequences_scores)
    stopped, _ = assert_generates_as(
        reference, pipe, stopping_criteria=[lambda ids, _: ids[:, 0] * 0 + ids.size(1) > 6]
    )
    assert stopped.sequences.shape[1] == 7
    assert traces(pipe) == 3 and not fetches and not stores

    del ours, theirs, stopped, _
    with torch.inference_mode():
        pipe.generate(**prompts(), max_new_tokens=2)
    assert kept_on_ranks(pipe) == 0


@pytest.mark.models
@pytest.mark.parametrize(
    "kind", ["gpt2", "mamba", *(pytest.param(kind, marks=slow) for kind in ("qwen2", "lfm2", "t5", "bart"))]
)
def test_caches_of_other_kinds(kind, fetches):
    parted = [f"model.decoder.layers.0.encoder_attn.{name}" for name in ("v_proj", "out_proj") if kind == "bart"]
    costs = dict.fromkeys(parted, pipecompile.LayerCost(1.0))  # so that the cut parts a cross-attention
    reference, pipe = compiled(model := tiny(kind), inplace=True, costs=costs)
    assert_generates_as(reference, model, max_new_tokens=8)
    before = traces(pipe)
    assert_generates_as(reference, model, max_new_tokens=14, num_beams=2)
    assert traces(pipe) <= before + 1
    assert {index for _, index in fetches} == ({4, 5} if parted else set())
    copies = {key for key, shard in pipe._session.weights.shards.items() if len(shard.ranks) > 1}
    assert not [key for key in copies if "proj" in key or "Attention" in key]  # every trace is cut alike


def test_the_first_step_makes_its_own_plan():
    options = {"microbatches": 2, "costs": {"lm_head": lambda shape: pipecompile.LayerCost(float(shape[1] == 7), 0, 0)}}
    reference, pipe = compiled(tiny(), **options)
    _, undisturbed = compiled(copy.deepcopy(reference), **options)
    pipe.generate(**prompts(1, padded=False), max_new_tokens=1)
    provisional = pipe.plan.stages
    optimizers = (
        pipe.optimizer(torch.optim.SGD(pipe._session.model.parameters(), 0.5)),
        torch.optim.SGD(reference.parameters(), 0.5),
    )
    pipe.step(**labelled())
    undisturbed.step(**labelled())
    assert provisional != pipe.plan.stages == undisturbed.plan.stages
    held = [
        each._session.commands.call(lambda rank: set(rank.state.tensors), lambda rank: ())
        for each in (pipe, undisturbed)
    ]
    assert held[0] == held[1]

    reference(**labelled()).loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    embedded = {"inputs_embeds": torch.randn(2, 3, 16)}
    assert_generates_as(reference, pipe, embedded, max_new_tokens=1)  # with the trained weights


def test_generating_leaves_training_in_place_as_it_was(monkeypatch):
    reference, pipe = compiled(model := with_lora(tiny(num_hidden_layers=1)), inplace=True, microbatches=2)
    runs = count_commands(monkeypatch, "run")

    def script(each):
        optimizer, found = torch.optim.SGD(each.parameters(), lr=0.5), []
        for _ in range(2):
            loss = each(**labelled()).loss
            found += [loss.item(), each.generate(**prompts(), max_new_tokens=3)]
            loss.backward()
        optimizer.step()
        return [*found, each.generate(**prompts(), max_new_tokens=3), each.state_dict()]

    torch.testing.assert_close(script(model), script(reference), rtol=1e-3, atol=1e-4)
    assert len(runs) == 2 * (2 + 3 * 3)  # the paused steps went on
    before = traces(pipe)
    tokens = model.generate(**prompts(), max_new_tokens=3)
    assert traces(pipe) == before and kept_on_ranks(pipe) == 0
    assert torch.equal(copy.deepcopy(model).generate(**prompts(), max_new_tokens=3), tokens)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cache_that_the_script_passes_and_reads():
    reference, pipe = compiled(model := tiny(num_hidden_layers=1), inplace=True)
    tokens = prompts(padded=False)["input_ids"]

    def script(each):
        cache = transformers.DynamicCache(config=each.config)
        layer = cache.layers[0]
        first = each.generate(tokens, past_key_values=cache, max_new_tokens=2, return_dict_in_generate=True)
        assert first.past_key_values is cache and cache.layers[0] is layer
        early = layer.keys
        layer.values[:, :, 1:3].zero_()
        with torch.no_grad():
            logits = each(first.sequences[:, -1:], past_key_values=cache).logits
        return (
            first.sequences,
            logits,
            early,
            layer.keys,
            layer.values,
            pickle.loads(pickle.dumps(cache)).get_seq_length(),
        )

    ours = script(model)
    assert torch.equal(pickle.loads(pickle.dumps(model)).lm_head.weight, reference.lm_head.weight)
    unread = [each.generate(tokens, max_new_tokens=2, return_dict_in_generate=True) for each in (model, reference)]
    pipe.close()
    torch.testing.assert_close(ours, script(reference), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(*(each.past_key_values.layers[0].keys for each in unread), rtol=1e-3, atol=1e-4)


@slow
def test_replicas_keep_their_own_rows(fetches):
    reference, pipe = compiled(tiny(), gpus=4, replicas=2)
    assert_generates_as(reference, pipe, prompts(4))
    assert_generates_as(reference, pipe, prompts(2), num_beams=2)
    assert not fetches
    assert_generates_as(reference, pipe, prompts(3), num_beams=3)  # one prompt's beams are in both
    assert_generates_as(reference, pipe, prompts(1))


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"assistant_model": None, "max_new_tokens": 8},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_ways_to_generate(settings):
    reference, pipe = compiled(tiny(num_hidden_layers=1))
    if "assistant_model" in settings:
        settings = settings | {"assistant_model": tiny(num_hidden_layers=1)}
    assert_generates_as(reference, pipe, prompts(1, padded=False), **settings)


@slow
def test_weights_that_generate_reads_itself_are_the_ranks():
    torch.manual_seed(1)
    reference = image_text.llava().eval()
    _, pipe = compiled(image_text.llava().eval())
    pipe.load_state_dict(reference.state_dict())
    inputs = image_text.square_batch([1, 2, 0])
    del inputs["labels"]
    assert_generates_as(reference, pipe, inputs, max_new_tokens=3)


@pytest.mark.parametrize("inplace", [True, False])
def test_threads_take_turns(inplace):
    reference, pipe = compiled(model := tiny(num_hidden_layers=1), inplace=inplace)
    batches = [prompts(rows) for rows in (2, 3, 4, 5)]
    with ThreadPoolExecutor(2) as pool:
        tokens = list(pool.map(lambda batch: (model if inplace else pipe).generate(**batch, max_new_tokens=6), batches))
    torch.testing.assert_close(tokens, [reference.generate(**batch, max_new_tokens=6) for batch in batches])


class Stateful(torch.nn.Module):
    """Its own `generate` resets and reads a buffer that each call updates."""

    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(3, 4), torch.nn.Linear(4, 3)
        self.register_buffer("state", torch.zeros(3))

    def forward(self, x):
        self.state.add_(self.head.bias.detach())
        return self.head(self.body(x)) + self.state

    def generate(self, x):
        self.state[:2].zero_()
        return [(self(x).detach(), self.state.clone(), self.state.data * 2, self.head.bias.tolist()) for _ in range(2)]


def test_a_generate_of_the_models_own_reads_and_writes_present_values():
    _, pipe = compiled(Stateful())
    pipe.load_state_dict((reference := Stateful()).state_dict())
    for _ in range(2):
        torch.testing.assert_close(pipe.generate(torch.ones(2, 3)), reference.generate(torch.ones(2, 3)))


@slow
def test_a_meta_model_with_a_split_head(tmp_path):
    (reference := tiny(tie_word_embeddings=True)).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = tiny(tie_word_embeddings=True)
    pipe = pipecompile.compile(model, weights=tmp_path, split_layers={"lm_head": 2}, **OPTIONS | {"schedule": "auto"})
    assert_generates_as(reference, pipe)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_refusals():
    with pytest.raises(TypeError, match="Linear has no generate"):
        pipecompile.compile(torch.nn.Linear(2, 2), gpus=1).generate(torch.ones(1, 2))
    _, pipe = compiled(tiny())
    cache = transformers.DynamicCache()
    cache.offloading = True
    with pytest.raises(pipecompile.PipeCompileError, match="cannot be offloaded"):
        pipe.generate(**prompts(), past_key_values=cache, max_new_tokens=1)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_paged_cache_is_refused_in_the_scripts_thread(inplace):
    _, pipe = compiled(tiny(), inplace=inplace)
    with pytest.raises(pipecompile.PipeCompileError, match="paged cache"):
        pipe.generate(**prompts(), cache_implementation="paged", max_new_tokens=1)


@slow
@pytest.mark.processes
def test_on_workers():
    reference, pipe = compiled(tiny())
    with pipe:
        ours, theirs = assert_generates_as(reference, pipe, do_sample=True)
        torch.testing.assert_close(
            *(each.past_key_values.layers[1].keys for each in (ours, theirs)), rtol=1e-3, atol=1e-4
        )


@slow
def test_under_torchrun():
    assert run(*torchrun(2), "tests/scripts/generating.py").split() == ["done", "done"]
