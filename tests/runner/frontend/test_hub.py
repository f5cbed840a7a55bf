import json
import sys

import pytest
import torch

import runner
from tests.support import assert_close, python

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_a_folder_declares_its_inputs_and_the_mask_and_token_types_may_be_left_out(tiny_bert):
    model, folder = tiny_bert
    compiled = runner.compile(folder, input_shape="2x7")
    assert [str(spec) for spec in compiled.signature.inputs] == [
        f"{name}: int64[2, 7]" for name in ("input_ids", "attention_mask", "token_type_ids")
    ]
    ids, mask = torch.randint(50, (2, 7)), torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    assert_close(compiled(ids, attention_mask=mask)[0], model(ids, attention_mask=mask)[0])
    stored = runner.compile(folder, input_shape="2x7")
    assert_close(stored(ids, attention_mask=mask)[0], model(ids, attention_mask=mask)[0])
    assert_close(compiled(input_ids=ids).pooler_output, model(ids).pooler_output)


def test_a_live_model_gives_its_own_output_class_and_its_cache_as_tensors():
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)).eval()
    ids = torch.randint(50, (1, 6))
    actual, expected = runner.compile(model, (ids,))(ids), model(ids)
    assert type(actual) is type(expected)
    assert_close(actual.logits, expected.logits)
    assert_close(actual.past_key_values[0][1], expected.past_key_values.layers[0].values)


def test_random_weights_need_only_the_configuration_and_follow_the_seed(tiny_bert):
    _, folder = tiny_bert
    (folder / "model.safetensors").unlink()
    with pytest.raises(runner.RunnerError, match=r"must hold a config\.json and weights"):
        runner.compile(folder)
    ids = torch.arange(12)[None]
    first, other = (runner.compile(folder, random_weights=True, seed=seed)(ids)[0] for seed in (1, 2))
    again = runner.compile(folder, random_weights=True, seed=1, cache_dir="second cache")(ids)[0]
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_class_may_be_chosen_and_missing_weights_are_reported(tiny_bert):
    _, folder = tiny_bert
    with pytest.warns(runner.RunnerWarning, match="lacks 2 weights, such as classifier"):
        compiled = runner.compile(module="transformers", class_name="BertForTokenClassification", pretrained=folder)
    assert [spec.name for spec in compiled.signature.outputs] == ["logits"]
    with pytest.raises(runner.RunnerError, match=r"no class 'BertModle'.*BertModel"):
        runner.compile(folder, class_name="BertModle")


OWN_CODE = """
import torch, transformers
open("ran", "w").close()

class Config(transformers.PretrainedConfig):
    model_type = "mine"

class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, x):
        return self.layer(x)
"""


def test_a_checkpoints_own_code_runs_only_on_request(tmp_path, monkeypatch):
    (folder := tmp_path / "custom").mkdir()
    classes = {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": classes}))
    (folder / "mine.py").write_text(OWN_CODE)
    with pytest.raises(runner.RunnerError, match=r"custom code(.|\n)*--trust_remote_code"):
        runner.compile(folder)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    compiled = runner.compile("custom", trust_remote_code=True, random_weights=True, input_shape="x=4,3")
    assert str(compiled.signature).endswith("(output: float32[4, 2])")


def test_a_missing_extra_gives_the_install_command(tiny_bert, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(runner.RunnerError, match=r"pip install 'tankrun\[hub\]'"):
        runner.compile(tiny_bert[1])


def test_an_unknown_id_is_explained():
    with pytest.raises(runner.RunnerError, match=r"Cannot load the model 'nobody/nothing'(.|\n)*without --offline"):
        runner.compile("nobody/nothing", offline=True)


@pytest.mark.hub
def test_a_real_model_verifies_and_then_runs_with_no_network_and_no_torch():
    compiled = runner.compile(MINILM)
    assert compiled.recipe.name == "fused"
    assert compiled.verification.relative_error < 1e-5
    code = """
        import sys
        def refuse(event, args):
            if event in ("socket.connect", "socket.getaddrinfo"):
                raise SystemExit("used the network")
        sys.addaudithook(refuse)
        from runner.cli.main import main
        print(main(["run", sys.argv[1], "--json", "result.json"]), "torch" in sys.modules)
    """
    assert python(code, MINILM).endswith("0 False")
    with open("result.json") as file:
        assert json.load(file).items() >= {"cache": "hit", "verified": True}.items()
