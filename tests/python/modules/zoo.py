"""Parts of training jobs, from torch, timm, PEFT and torchmetrics. Each table maps names to makers.

Every model takes a batch of 3 x 8 x 8 images, and gives scores for three classes.
"""

import copy

import peft
import timm.optim
import timm.scheduler
import timm.utils
import torch
import torchmetrics
from timm.models import VisionTransformer, resnet
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils
from torch.utils import data
from torchmetrics import classification, wrappers

STEPS = 7
RATE = 0.01


def dense(first=None, middle=None):
    layers = [first or nn.Linear(192, 6), middle or nn.LayerNorm(6), nn.Tanh(), nn.Dropout(0.2)]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(6, 3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(64, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, images):
        return self.head(self.cell(images.flatten(2))[0][:, -1])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(3, 4), nn.Linear(4, 3)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.head.weight = self.words.weight

    def forward(self, images):
        tokens = images[:, :, 0].argmax(1)
        return self.head(self.layer(self.words(tokens)).mean(1))


def observed():
    from torch.ao import quantization

    per_channel = quantization.FakeQuantize(
        quantization.MovingAveragePerChannelMinMaxObserver,
        qscheme=torch.per_channel_affine,
        ch_axis=1,
    )
    return dense(middle=nn.Sequential(per_channel, quantization.HistogramObserver(bins=16)))


def pruned():
    model = dense()
    prune.random_unstructured(model[1], "weight", 0.5)
    return model


def vision_transformer():
    return VisionTransformer(8, 4, num_classes=3, embed_dim=4, depth=1, num_heads=2, drop_rate=0.1)


def residual():
    return resnet.ResNet(resnet.BasicBlock, (1,) * 4, 3, channels=(4,) * 4, drop_path_rate=0.2)


MODELS = {
    "dense": dense,
    "batch norm": lambda: dense(middle=nn.BatchNorm1d(6)),
    "lazy": lambda: dense(nn.LazyLinear(6), nn.LazyBatchNorm1d()),
    "recurrent": Recurrent,
    "tied": Tied,
    "weight norm": lambda: dense(parametrizations.weight_norm(nn.Linear(192, 6))),
    "spectral norm": lambda: dense(parametrizations.spectral_norm(nn.Linear(192, 6))),
    "old spectral norm": lambda: dense(nn.utils.spectral_norm(nn.Linear(192, 6))),
    "orthogonal": lambda: dense(middle=parametrizations.orthogonal(nn.Linear(6, 6))),
    "pruned": pruned,
    "observed": observed,
    "timm's transformer": vision_transformer,
    "timm's residual": residual,
}


def adapted(config, **options):
    def make():
        with torch.random.fork_rng():
            torch.manual_seed(0)  # Every start has the same pretrained base.
            base = dense(middle=nn.BatchNorm1d(6))
        return peft.get_peft_model(base, config(target_modules=["1"], **options))

    return make


ADAPTED = {
    "LoRA": adapted(peft.LoraConfig, r=2, lora_dropout=0.1, modules_to_save=["5"]),
    "DoRA": adapted(peft.LoraConfig, r=2, use_dora=True),
    "IA3": adapted(peft.IA3Config, feedforward_modules=[]),
    "LoHa": adapted(peft.LoHaConfig, r=2),
    "VeRA": adapted(peft.VeraConfig, r=2),
}
MODELS |= ADAPTED


def wrap_last_layer(wrap):
    def apply(model):
        *_, name = (name for name, each in model.named_modules() if type(each) is nn.Linear)
        if isinstance(model, peft.PeftModel):  # An adapter reaches into its own layers.
            name = "base_model.model.1"
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, wrap(model.get_submodule(name)))
        return model

    return apply


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "none": lambda model: model,
    "DataParallel": nn.DataParallel,
    "compiled": compiled,
    "checkpointed layer": wrap_last_layer(checkpoint_wrapper),
    "compiled layer": wrap_last_layer(compiled),
    "both": lambda model: nn.DataParallel(wrap_last_layer(checkpoint_wrapper)(model)),
}


def from_torch(name, **options):
    return lambda groups: getattr(optim, name)(groups, lr=RATE, **options)


def from_timm(name):
    return lambda groups: timm.optim.create_optimizer_v2(groups, name, lr=RATE)


TORCHS = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop"
TIMMS = (
    "adabelief adafactor adafactorbv adamp adan adopt cadamw kron lamb laprop lars lion madgrad "
    "mars muon nadamw novograd rmsproptf sgdp"
)
OPTIMIZERS = {
    **{name: from_torch(name) for name in TORCHS.split()},
    "SGD": from_torch("SGD", momentum=0.9, nesterov=True),
    "AMSGrad": from_torch("Adam", amsgrad=True, foreach=True),
    "LBFGS": from_torch("LBFGS", max_iter=2, history_size=3),
    **{f"timm's {name}": from_timm(name) for name in TIMMS.split()},
    "Lookahead": lambda groups: timm.optim.Lookahead(optim.Adam(groups, lr=RATE), k=3),
}


def sequential(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3),
        lr_scheduler.CosineAnnealingLR(optimizer, 4),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def chained(optimizer):
    parts = [lr_scheduler.ConstantLR(optimizer, 0.5, 3), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return lr_scheduler.ChainedScheduler(parts)


SCHEDULERS = {
    "none": lambda _: None,
    "step": lambda each: lr_scheduler.StepLR(each, 2),
    "milestones": lambda each: lr_scheduler.MultiStepLR(each, [2, 5]),
    "lambda": lambda each: lr_scheduler.LambdaLR(each, lambda step: 1 / (1 + step)),
    "restarts": lambda each: lr_scheduler.CosineAnnealingWarmRestarts(each, 2, 2),
    "one cycle": lambda each: lr_scheduler.OneCycleLR(each, RATE, STEPS + 1, cycle_momentum=False),
    "cyclic": lambda each: lr_scheduler.CyclicLR(each, RATE / 9, RATE, 2, cycle_momentum=False),
    "plateau": lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=1),
    "sequential": sequential,
    "chained": chained,
    "SWA": lambda each: swa_utils.SWALR(each, RATE / 2, anneal_epochs=4),
    "timm's cosine": lambda each: timm.scheduler.CosineLRScheduler(each, 4, warmup_t=2),
    "timm's noisy": lambda each: timm.scheduler.StepLRScheduler(each, 2, 0.5, noise_range_t=1),
    "timm's plateau": lambda each: timm.scheduler.PlateauLRScheduler(each, patience_t=1),
}


def step_scheduler(scheduler, step, loss):
    if isinstance(scheduler, timm.scheduler.scheduler.Scheduler):
        scheduler.step(step, loss)
    elif isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        scheduler.step(loss)
    else:
        scheduler.step()


class Teacher(nn.Module):
    """A frozen copy that follows the model through `.data`, as in DINO."""

    def __init__(self, model):
        super().__init__()
        self.copy = copy.deepcopy(model).requires_grad_(False)

    def update(self, model):
        for ours, theirs in zip(self.parameters(), model.parameters(), strict=True):
            ours.data.lerp_(theirs.data, 0.1)


AVERAGES = {
    "none": lambda _: None,
    "SWA": swa_utils.AveragedModel,
    "EMA": lambda model: swa_utils.AveragedModel(
        model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)
    ),
    "teacher": Teacher,
    "timm's second": lambda model: timm.utils.ModelEmaV2(model, 0.9),
    "timm's third": lambda model: timm.utils.ModelEmaV3(model, 0.9),
    "timm's rounding": lambda model: timm.utils.ModelEmaV3(model, 0.9, dtype=torch.bfloat16),
}

METRICS = {
    "none": lambda: None,
    "accuracy": lambda: classification.MulticlassAccuracy(3),
    "curve": lambda: classification.MulticlassAUROC(3),
    "collection": lambda: torchmetrics.MetricCollection(
        [classification.MulticlassPrecision(3), classification.MulticlassRecall(3)]
    ),
    "window": lambda: wrappers.Running(classification.MulticlassAccuracy(3), 3),
    "by class": lambda: wrappers.ClasswiseWrapper(
        classification.MulticlassF1Score(3, average=None)
    ),
}


class Images(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        image = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(index))
        return image + 0.1 * torch.randn(3, 8, 8), index % 3


class Stream(data.IterableDataset):
    def __iter__(self):
        return map(Images().__getitem__, torch.randperm(12).tolist())


LOADERS = {
    "in order": lambda: data.DataLoader(Images(), 4),
    "shuffled": lambda: data.DataLoader(Images(), 5, shuffle=True, drop_last=True),
    "weighted": lambda: data.DataLoader(
        Images(), 4, sampler=data.WeightedRandomSampler(range(1, 13), 8)
    ),
    "one rank's": lambda: data.DataLoader(
        Images(), 3, sampler=data.DistributedSampler(Images(), num_replicas=2, rank=1)
    ),
    "stream": lambda: data.DataLoader(Stream(), 4),
}
