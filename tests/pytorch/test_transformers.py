"""Models of Transformers on treadle, against the same weights on the library's eager code."""

import copy

import pytest
import torch
from torch_cases import assert_close

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402

from treadle.torch import graphs_of  # noqa: E402
from treadle.transformers.masks import make_mask  # noqa: E402

pytestmark = pytest.mark.devices("cpu", "cuda")

TOKENS, VOCABULARY = 21, 50
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
DECODER = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "llama": DECODER,
    "gpt2": SIZES | dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0),
    "qwen3_moe": DECODER | {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2},
    "mistral": DECODER | {"sliding_window": 5},
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": DECODER | {"sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def pair(name, device, dtype=torch.float32):
    """Ours and theirs."""
    torch.manual_seed(0)
    models = [
        transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(name, **copy.deepcopy(MODELS[name])),
            attn_implementation=implementation,
            experts_implementation=implementation,
        ).to(device.name, dtype)
        for implementation in ("treadle", "eager")
    ]
    with torch.no_grad():
        for parameter in models[0].parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)  # Biases start at zero.
    models[1].load_state_dict(models[0].state_dict())
    return models


def batch(kind, device):
    ids = torch.randint(2, VOCABULARY, (2, TOKENS), device=device.name)
    place = torch.arange(TOKENS, device=device.name)
    if kind == "packed":
        positions = torch.stack([torch.where(place < 8, place, place - 8), place % 7])
        return {"input_ids": ids, "position_ids": positions, "use_cache": False}
    masks = {"plain": place >= 0, "left": place >= 6, "right": place < 12, "holes": place % 5 != 2}
    return {"input_ids": ids, "attention_mask": torch.stack([masks["plain"], masks[kind]]).long()}


def logits_and_gradients(model, inputs):
    logits = model(**inputs).logits
    logits = logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits
    return [logits, *torch.autograd.grad(logits.float().logsumexp(-1).sum(), list(model.parameters()))]


@pytest.mark.parametrize("kind", ["plain", "left", "right", "holes", "packed"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(device, name, kind):
    models, inputs = pair(name, device), batch(kind, device)
    assert_close(*(logits_and_gradients(model, inputs) for model in models), 1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe"])
def test_in_bf16_the_error_is_no_worse_than_the_librarys(device, name):
    (ours, theirs), inputs = pair(name, device, torch.bfloat16), batch("left", device)
    exact = logits_and_gradients(copy.deepcopy(theirs).float(), inputs)

    def error(model):
        pairs = zip(logits_and_gradients(model, inputs), exact, strict=True)
        return sum((found - wanted).norm() / wanted.norm() for found, wanted in pairs)

    assert error(ours) < 1.5 * error(theirs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["plain", "left"])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt_oss"])
def test_generation(device, name, kind, cache):
    models, inputs = pair(name, device), batch(kind, device)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    results = (
        model.generate(**inputs, **options, cache_implementation=cache, disable_compile=True) for model in models
    )
    assert_close(*(result.logits for result in results), 1e-4)


def test_a_prompt_may_be_continued_by_several_tokens(device):
    (ours, theirs), ids = pair("mistral", device), batch("plain", device)["input_ids"]
    cache = ours(ids[:, :9]).past_key_values
    assert_close([ours(ids[:, 9:], cache=cache).logits], [theirs(ids).logits[:, 9:]], 1e-4)


def test_the_lengths_of_a_flattening_collator(device):
    ours, theirs = pair("mistral", device)
    sequences = [torch.randint(2, VOCABULARY, (length,)).tolist() for length in (9, 3, 12)]
    inputs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(
        [{"input_ids": s} for s in sequences]
    )
    inputs = {name: each.to(device.name) if torch.is_tensor(each) else each for name, each in inputs.items()}
    expected = torch.cat([theirs(torch.tensor([each], device=device.name)).logits for each in sequences], 1)
    assert_close([ours(**inputs).logits], [expected], 1e-4)


def test_a_compiled_model_keeps_the_intervals(device):
    (ours, theirs), inputs, masks = pair("mistral", device), batch("packed", device), []

    def backend(module, _):
        masks.extend(node.args[10] for node in module.graph.nodes if node.target is torch.ops.treadle.attention.default)
        return module

    torch.compiler.reset()
    assert_close(
        [torch.compile(ours, fullgraph=True, backend=backend)(**inputs).logits], [theirs(**inputs).logits], 1e-4
    )
    assert len(masks) == 2 and None not in masks


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_encoders_cross_attention_and_position_biases(device, name):
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.AutoConfig.for_model(name, **(sizes if name == "t5" else DECODER))
    inputs, results = batch("right", device), []
    inputs |= {"decoder_input_ids": inputs["input_ids"][:, :6]} if name == "t5" else {}
    for implementation in ("treadle", "eager"):
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=implementation)
        results.append([model.to(device.name).eval()(**inputs).last_hidden_state])
    assert_close(*results, 1e-4)


def test_an_moe_model_runs_the_fused_layer(device):
    model, inputs = pair("qwen3_moe", device)[0], batch("plain", device)
    assert [name for name, _ in graphs_of(lambda: model(**inputs))] == ["attention", "moe_mlp"] * 2


@pytest.mark.devices("cpu")
@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    "function, has_intervals",
    [
        (masking_utils.bidirectional_mask_function, True),
        (masking_utils.sliding_window_causal_mask_function(3), True),
        (masking_utils.chunked_causal_mask_function(4, torch.tensor([0, 7])), False),
        (masking_utils.sliding_window_bidirectional_mask_function(3), False),
        (masking_utils.and_masks(masking_utils.causal_mask_function, lambda b, h, i, j: j % 2 == 0), False),
    ],
)
def test_a_mask_keeps_what_the_librarys_does(function, has_intervals):
    padding = torch.stack([torch.arange(14) < 12, torch.arange(14) >= 7])
    sizes = {"batch_size": 2, "q_length": 8, "kv_length": 13, "q_offset": 6, "kv_offset": 2}
    options = sizes | {"mask_function": function, "attention_mask": padding, "allow_is_causal_skip": False}
    mask, keys = make_mask(**options), torch.arange(13)
    kept = (keys >= mask[..., 1:2]) & (keys < mask[..., 2:]) if has_intervals else mask == 0
    assert torch.equal(kept, masking_utils.sdpa_mask(**options))


@pytest.mark.slow
@pytest.mark.devices("cpu")
@pytest.mark.usefixtures("device")
def test_pretrained_gpt2_generates_the_same_text():
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    prompts = tokenizer(["The loom", "In the middle of the night, the old"], padding=True, return_tensors="pt")
    model, texts = transformers.AutoModelForCausalLM.from_pretrained(name), []
    for implementation in ("sdpa", "treadle"):
        model.set_attn_implementation(implementation)
        texts.append(tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=24, do_sample=False)))
    assert texts[0] == texts[1] and graphs_of(lambda: model(**prompts))
