"""Tests that a compiled SentenceTransformer, CrossEncoder or pipeline behaves as the original does."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import runner
from runner.runtime.artifact import MLIR
from tests.text_models import SENTENCES, saved


def skips_padding(module):
    (build,) = module.builds
    assert build.verification.verified
    return "valid_rows" in build._loaded.artifact.path(MLIR).read_text()


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], [*expected.values()]
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, str | None):
        assert actual == expected
    else:
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_a_sentence_transformer_is_built_once_for_every_length_and_thread(compiles):
    original = SentenceTransformer(saved("bert"), device="cpu").train()
    fast = runner.compile(original)
    with ThreadPoolExecutor(3) as pool:
        first = list(pool.map(fast.encode, SENTENCES))
    assert type(fast) is SentenceTransformer and all(module.training for module in original.modules())
    assert_same(first, [*original.encode(SENTENCES)])
    for settings in ({"batch_size": 4}, {"prompt": "query "}, {"output_value": "token_embeddings"}):
        assert_same(fast.encode(SENTENCES, **settings), original.encode(SENTENCES, **settings))
    assert skips_padding(fast[0].auto_model)

    fast.max_seq_length = 5
    assert original.max_seq_length == 64 and fast.state_dict().keys() == original.state_dict().keys()
    with pytest.raises(runner.RunnerError, match=r"cannot be changed to torch\.float16"):
        fast.half()
    fast.save("again")
    assert_same(SentenceTransformer("again", device="cpu").encode(SENTENCES), fast.encode(SENTENCES))
    assert_same(pickle.loads(pickle.dumps(fast)).encode(SENTENCES), fast.encode(SENTENCES))

    with torch.no_grad():
        original[0].auto_model.embeddings.word_embeddings.weight.neg_()
    assert_same(fast.encode("ab"), original.encode("ab"))
    assert len(compiles) == 1


def test_a_module_that_mixes_positions_still_gets_the_padding():
    layers = [modules.Transformer(saved("bert")), modules.CNN(16, 4, [3]), modules.Pooling(4)]
    original = SentenceTransformer(modules=layers, device="cpu")
    assert_same(runner.compile(original).encode(SENTENCES), original.encode(SENTENCES))


def test_a_cross_encoder_scores_pairs():
    original = CrossEncoder(saved("bert", "BertForSequenceClassification", num_labels=1), device="cpu")
    fast, pairs = runner.compile(original), [("a cat", sentence) for sentence in SENTENCES]
    assert_same(fast.predict(pairs, batch_size=4), original.predict(pairs, batch_size=4))
    assert skips_padding(fast.model)


class Answers(transformers.Pipeline):
    """transformers 5 leaves extractive question answering to a pipeline of the user's own."""

    def _sanitize_parameters(self):
        return {}, {}, {}

    def preprocess(self, context):
        return self.tokenizer("who", context, return_tensors="pt")

    def _forward(self, inputs):
        return self.model(**inputs)

    def postprocess(self, outputs):
        return {name: outputs[name][0].numpy() for name in ("start_logits", "end_logits")}


@pytest.mark.parametrize(
    ("task", "kind", "skips"),
    [
        ("text-classification", "BertForSequenceClassification", True),
        ("token-classification", "BertForTokenClassification", True),
        ("feature-extraction", "BertModel", False),  # It returns the padded positions.
        (Answers, "BertForQuestionAnswering", False),
    ],
)
def test_a_text_pipeline_gives_the_same_results(task, kind, skips):
    model = getattr(transformers, kind).from_pretrained(saved("bert", kind))
    parts = {"model": model, "tokenizer": transformers.AutoTokenizer.from_pretrained("bert"), "device": "cpu"}
    original = transformers.pipeline(task, **parts) if isinstance(task, str) else task(**parts)
    fast = runner.compile(original, ("a first call",))
    assert type(fast) is type(original) and original.model is model and skips_padding(fast.model) is skips
    assert_same(fast(SENTENCES, batch_size=4), original(SENTENCES, batch_size=4))
    assert len(fast.model.builds) == 1


def test_an_image_pipeline_gets_dynamic_sides_once_they_vary():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=5)
    model, processor = transformers.ResNetForImageClassification(config).eval(), transformers.ViTImageProcessorPil
    parts = {"model": model, "image_processor": processor(do_resize=False), "device": "cpu"}
    original = transformers.pipeline("image-classification", **parts)
    fast, cat = runner.compile(original), Image.fromarray(skimage.data.chelsea())
    for size, count, builds in (((32, 32), 1, 1), ((32, 32), 3, 1), ((40, 48), 1, 2), ((56, 36), 2, 2)):
        images = [cat.rotate(10 * n).resize(size) for n in range(count)]
        assert_same(fast(images, batch_size=count), original(images, batch_size=count))
        assert len(fast.model.builds) == builds


def test_what_cannot_be_compiled_is_refused_at_once():
    pipeline = transformers.pipeline("feature-extraction", saved("bert"), device="cpu")
    calls = {
        "already compiled": lambda: runner.compile(runner.compile(pipeline)),
        "Leave out --batch_size": lambda: runner.compile(pipeline, batch_size=2),
        "Leave out the example": lambda: runner.compile(SentenceTransformer("bert", device="cpu"), (["hi"],)),
        "holds no PyTorch model": lambda: runner.compile(SentenceTransformer(modules=[modules.BoW(["a"])])),
        "Pass its `model`": lambda: runner.benchmark(pipeline),
    }
    for message, call in calls.items():
        with pytest.raises(runner.RunnerError, match=message):
            call()


@pytest.mark.hub
def test_a_real_sentence_transformer():
    original = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    fast, texts = runner.compile(original), [*SENTENCES, "A long text is cut off. " * 100]
    assert_same(fast.encode(texts[0]), original.encode(texts[0]))
    assert_same(fast.encode(texts), original.encode(texts))
    assert skips_padding(fast[0].auto_model)
