"""Background saves and checked resumes for the Hugging Face Trainer.

trainer = attach(Trainer(...))
trainer.train(resume_from_checkpoint=True)
"""

try:
    import transformers as _transformers  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        "waypost.transformers needs Transformers; run: pip install 'waypost[transformers]'",
        name=error.name,
    ) from None

from waypost import _public
from waypost.transformers._attaching import attach
from waypost.transformers._sealing import SealCheckpoints, latest_checkpoint

__all__ = ["SealCheckpoints", "attach", "latest_checkpoint"]

_public.publish(__name__)
