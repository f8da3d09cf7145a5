from .architectures.topk import SparseTopKTrainingSAE as SparseTopKTrainingSAE
from .collection import Dictionaries as Dictionaries
from .evaluation import Evaluation as Evaluation
from .evaluation import LayerEvaluation as LayerEvaluation
from .storage.manifest import Manifest as Manifest
from .training.trainer import FusedSAETrainer as FusedSAETrainer
