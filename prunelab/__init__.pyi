from .callbacks.budget import BudgetCallback as BudgetCallback
from .callbacks.compression import CompressionCallback as CompressionCallback
from .callbacks.lottery import LotteryCallback as LotteryCallback
from .callbacks.pruning import PruningCallback as PruningCallback
from .callbacks.regrowth import RegrowthCallback as RegrowthCallback
from .callbacks.schedule import GradualScheduleCallback as GradualScheduleCallback
from .callbacks.shrink import ShrinkCallback as ShrinkCallback
from .core.errors import InputError as InputError, PrunelabWarning as PrunelabWarning
from .core.notes import note as note
from .core.precision import eigh as eigh, linear as linear
from .data.chat import ChatData as ChatData
from .data.images import ImageData as ImageData
from .data.python_docs import PythonDocs as PythonDocs
from .data.sentences import SentenceData as SentenceData
from .data.seq2seq import Seq2SeqData as Seq2SeqData
from .data.speech import SpeechData as SpeechData
from .data.text import TextData as TextData
from .data.text_classification import TextClassificationData as TextClassificationData
from .data.token_classification import TokenClassificationData as TokenClassificationData
from .evaluation.causal_lm import CausalLM as CausalLM
from .evaluation.supervised import Classification as Classification, Regression as Regression
from .evaluation.task import Task as Task
from .export.loading import load as load
from .export.saving import save as save
from .finetune.adapter import Adapter as Adapter
from .finetune.base import Finetune as Finetune, Full as Full
from .finetune.bitfit import BitFit as BitFit
from .finetune.distillation import Distillation as Distillation
from .finetune.lora import LoRA as LoRA
from .finetune.privacy import Privacy as Privacy
from .finetune.prompts import PrefixTuning as PrefixTuning, PromptTuning as PromptTuning
from .finetune.qlora import QLoRA as QLoRA
from .finetune.rates import (
    ConstantRate as ConstantRate,
    CosineDecay as CosineDecay,
    ExponentialDecay as ExponentialDecay,
    LinearDecay as LinearDecay,
    LRSchedule as LRSchedule,
    StepDecay as StepDecay,
)
from .models.reference import CifarResNet as CifarResNet, LeNet as LeNet, ResidualCNN as ResidualCNN
from .models.targets import Target as Target
from .pruning.allocations.alpha_pruning import AlphaPruning as AlphaPruning
from .pruning.allocations.base import Allocation as Allocation, Survey as Survey
from .pruning.allocations.by_score import OWL as OWL, Global as Global, Sensitivity as Sensitivity
from .pruning.allocations.by_shape import ERK as ERK, PerLayer as PerLayer, Uniform as Uniform
from .pruning.calibration.block import Block as Block, BlockGradientSum as BlockGradientSum
from .pruning.calibration.gradients import Calibration as Calibration, GradientSum as GradientSum
from .pruning.calibration.statistics import (
    InputStatistics as InputStatistics,
    InputSum as InputSum,
    Statistic as Statistic,
)
from .pruning.keep_zeros import keep_zeros as keep_zeros
from .pruning.learning.options import Learning as Learning
from .pruning.masks import Masks as Masks
from .pruning.methods.admm import ADMM as ADMM
from .pruning.methods.alps import ALPS as ALPS
from .pruning.methods.base import Method as Method, ScoredMethod as ScoredMethod
from .pruning.methods.dsnot import DSnoT as DSnoT
from .pruning.methods.flap import FLAP as FLAP
from .pruning.methods.movement import Movement as Movement
from .pruning.methods.pruner_zero import PrunerZero as PrunerZero
from .pruning.methods.ria import RIA as RIA
from .pruning.methods.scored import Magnitude as Magnitude, Minitron as Minitron, Random as Random, Wanda as Wanda
from .pruning.methods.sleb import SLEB as SLEB
from .pruning.methods.snip import SNIP as SNIP
from .pruning.methods.sparsegpt import SparseGPT as SparseGPT
from .pruning.methods.synflow import SynFlow as SynFlow
from .pruning.methods.taylor import Taylor as Taylor
from .pruning.methods.thanos import Thanos as Thanos
from .pruning.methods.unit_method import Stack as Stack, UnitMethod as UnitMethod, UnitWeights as UnitWeights
from .pruning.methods.wanda_plus_plus import WandaPlusPlus as WandaPlusPlus
from .pruning.patterns.quota import Quota as Quota
from .pruning.patterns.shapes import Group as Group, Pattern as Pattern
from .pruning.policies.base import MaskPolicy as MaskPolicy
from .pruning.reconstruction import Reconstruction as Reconstruction
from .pruning.report import PruningReport as PruningReport, StageReport as StageReport
from .pruning.session import PruningSession as PruningSession
from .pruning.shrinking.goal import Shrinking as Shrinking
from .stages.base import Plan as Plan, Stage as Stage
from .stages.context import Context as Context
from .stages.learn import Learn as Learn
from .stages.memory import Memory as Memory
from .stages.one_shot import prune as prune
from .stages.prune import Prune as Prune
from .stages.quantize import Quantize as Quantize
from .stages.rotate import Rotate as Rotate
from .stages.shrink import Shrink as Shrink
from .stages.train import Train as Train
from .training.module import PrunableModule as PrunableModule

__version__: str
__all__: list[str]
