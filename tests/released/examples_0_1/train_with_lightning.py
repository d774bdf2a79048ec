"""A Lightning trainer that saves through Waypost. Kill it at any time, and run it again."""

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from waypost.lightning import CheckpointIO


class Regressor(L.LightningModule):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def sine(count: int) -> DataLoader[tuple[Tensor, ...]]:
    inputs = torch.rand(count, 1) * 6 - 3
    return DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=32)


def train(folder: str, epochs: int) -> None:
    torch.manual_seed(0)
    saver = ModelCheckpoint(folder, monitor="val_loss", save_top_k=2, save_last=True)
    trainer = L.Trainer(
        max_epochs=epochs, devices=1, logger=False, callbacks=[saver], plugins=[CheckpointIO()]
    )
    trainer.fit(Regressor(), sine(256), sine(64), ckpt_path="last")
    print(f"The best is {saver.best_model_path}, with a loss of {saver.best_model_score:.4f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()
    train(args.folder, args.epochs)
