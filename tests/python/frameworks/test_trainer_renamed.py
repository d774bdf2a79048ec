"""Models whose weights `save_pretrained` stores under other names than they have."""

import copy
import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import assert_same, hugging_face
from support.hugging_face import RANKED, On, gpt2, make
from waypost.transformers import attach

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("one_thread")
SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


def neox(kind=transformers.GPTNeoXForCausalLM, *arguments):
    """Its head is renamed."""
    return kind(transformers.GPTNeoXConfig(num_attention_heads=2, **SIZES), *arguments)


def mixtral():
    """The tensors of its experts are split."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_local_experts=2, **heads, **SIZES)
    return transformers.MixtralForCausalLM(config)


def sharded():
    model = mixtral()
    model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size=1500)
    return model


def with_new_head(make_head):
    """from_pretrained builds the head that the config describes, and not this one."""
    model = mixtral()
    model.lm_head = make_head()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits[..., :16].float().contiguous())
    return model


def wider_head():
    return with_new_head(lambda: torch.nn.Linear(16, 20, bias=False))


def deeper_head():
    return with_new_head(lambda: torch.nn.Sequential(torch.nn.Linear(16, 16)))


def double_head():
    model = with_new_head(lambda: torch.nn.Linear(16, 16, bias=False, dtype=torch.float64))
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    return model


def with_older_names():
    """Every version of Transformers saves this model's last norm under another name."""
    model = gpt2()
    save = model.save_pretrained

    def save_renamed(folder, **options):
        state = {name.replace("ln_f", "old"): each for name, each in model.state_dict().items()}
        save(folder, **options | {"state_dict": state})

    model.save_pretrained = save_renamed
    return model


def train(folder, *callbacks, **options):
    trainer = attach(make(folder, *callbacks, seal=False, **options))
    trainer.train(resume_from_checkpoint=True)
    return trainer.model.state_dict()


@pytest.mark.filterwarnings("error:the Trainer left")
@pytest.mark.parametrize("model", [neox, mixtral, sharded, wider_head, deeper_head, double_head])
def test_a_resume_is_exact(folder, model):
    whole = train(folder, model=model, max_steps=4)
    shutil.rmtree(folder / "checkpoint-4")
    assert_same(train(folder, model=model, max_steps=4), whole)


@pytest.mark.parametrize("model", [neox, sharded])
def test_the_best_model_is_loaded_whole(folder, model):
    best = {}
    note = On("on_step_end", 4, lambda: best.update(copy.deepcopy(trainer.model.state_dict())))
    trainer = attach(make(folder, note, seal=False, model=model, max_steps=6, **RANKED))
    trainer.train()
    assert_same(dict(trainer.model.state_dict()), best)


def test_weights_that_cannot_be_loaded_are_warned_of(folder):
    class Wrapper(transformers.PreTrainedModel):
        config_class = transformers.GPTNeoXConfig

        def __init__(self, config, name):
            super().__init__(config)
            self.name = name
            self.add_module(name, torch.nn.Embedding(16, 16))

        def forward(self, input_ids, labels):
            return {"loss": self.get_submodule(self.name)(input_ids).square().mean()}

    train(folder, model=lambda: neox(Wrapper, "old"), max_steps=2)
    with pytest.warns(UserWarning, match="left 1 .* 'new.weight', .* failed with TypeError"):
        train(folder, model=lambda: neox(Wrapper, "new"), max_steps=4)


def test_the_callback_alone_warns_of_what_the_trainer_left_unloaded(folder):
    message = "checkpoint-{}' has 2 tensors, such as 'transformer.old.bias', .* call .*attach"
    with pytest.warns(UserWarning, match=message.format(4)):
        hugging_face.train(folder, model=with_older_names, max_steps=6, **RANKED)
    with pytest.warns(UserWarning, match=message.format(6)):
        hugging_face.train(folder, model=with_older_names, resume=folder / "checkpoint-6")


@pytest.mark.filterwarnings("error:.*does not load those")
def test_tied_weights_and_a_damaged_folder_that_was_not_resumed_get_no_warning(folder, tmp_path):
    hugging_face.train(folder, max_steps=4, **RANKED)
    copied = shutil.copytree(folder / "checkpoint-4", tmp_path / "copied")
    (folder / "checkpoint-4" / "model.safetensors").write_bytes(b"cut")
    assert hugging_face.train(folder, max_steps=6, resume=copied).state.global_step == 6


def test_an_attached_trainer_that_only_seals_resumes_exactly_too(folder):
    with pytest.warns(UserWarning, match="save_on_each_node") as warnings:
        whole = train(folder, model=mixtral, max_steps=4, save_on_each_node=True)
        shutil.rmtree(folder / "checkpoint-4")
        assert_same(train(folder, model=mixtral, max_steps=4, save_on_each_node=True), whole)
    assert not any("does not load" in str(each.message) for each in warnings)


def test_a_subclass_that_loads_by_itself_is_warned(folder):
    class ByName(transformers.Trainer):
        def _load_from_checkpoint(self, checkpoint):
            self.model.load_state_dict(load_file(f"{checkpoint}/model.safetensors"), strict=False)

        def _load_best_model(self):
            self._load_from_checkpoint(self.state.best_model_checkpoint)

    options = {"model": with_older_names, "kind": ByName}
    with pytest.warns(UserWarning, match="checkpoint-4' has 2 .* call super"):
        train(folder, max_steps=6, **options, **RANKED)
    with pytest.warns(UserWarning, match="checkpoint-6' has 2 .*_load_from_checkpoint call super"):
        train(folder, max_steps=8, **options)
