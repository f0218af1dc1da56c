"""The short --help of the commands that take a config. It imports nothing, so that it answers at once."""

_MODEL = """\
  --model.network NAME          a hub name, a model's folder, or a finished run's folder
  --model.dtype DTYPE           float32, bfloat16 or float16
  --model.offload PLACE         where the blocks wait: auto (default), none, cpu or disk
"""
_DATA = """\
data:
  --data CLASS                  TextData (default), ChatData, TextClassificationData, ImageData,
                                SentenceData, TokenClassificationData, Seq2SeqData or SpeechData
  --data.train SOURCE           a file, a folder or a hub data set
  --data.validation SOURCE      by default, 5% cut from train
  --data.test SOURCE            by default, another 5% cut from train
  --data.calibration SOURCE     by default, the training data
  --data.sequence_length N      tokens in a window of text (512)
  --data.batch_size N           windows or examples in a batch (8)
"""
_EVALUATION = """\
  --evaluate.max_samples N      score only the first windows of a text, or a sample of the examples
  --evaluate.stride N           tokens between the starts of windows
"""
_MORE = """\
more:
  --help-all                    every key
  --data.help CLASS             the arguments of a class; also --pruning.method.help and the like
  --print_config                the resolved settings, as a config file
"""
_FIT = f"""\
usage: prunelab {{command}} [--config FILE]... [--KEY=VALUE]...

{{summary}}

Every key of a config file is also a flag, and later ones override earlier ones. For example:

  prunelab {{command}} --config configs/quickstart.yaml
  prunelab {{command}} --model.network=distilbert/distilgpt2 --data.train=corpus.txt \\
      --pruning.method=SparseGPT --pruning.sparsity=0.5 --trainer.max_steps=0

model:
{_MODEL}\
  --model.finetune CLASS        Full (default), LoRA, QLoRA, BitFit, Adapter, PrefixTuning or PromptTuning
  --model.learning_rate RATE    the peak rate; 1e-4 for Full and LoRA
  --model.distillation true     also learn from the dense model

{_DATA}
pruning:
  --pruning.sparsity SHARE      how much to remove, from 0 to below 1
  --pruning.method CLASS        SparseGPT (default with data), Magnitude, Wanda, ADMM, RIA, ALPS, FLAP and others
  --pruning.pattern PATTERN     unstructured (default), 2:4, block:4x4, row or column;
                                to shrink the model: neurons, heads, layers or channels
  --pruning.allocation CLASS    Uniform (default), Global, ERK, OWL, AlphaPruning, Sensitivity or PerLayer
  --pruning.quantize GRID       int8 or int4, solved together with the mask; or iq4_nl, with no mask
  --pruning.rotate WHEN         true or auto, to first change the axes to ones where pruning does less harm
  --shrink.parameters SHARE     remove whole units until that share is left; or --shrink.macs, --shrink.latency
  --pruning.exclude PATTERNS    layers to leave dense, such as "*.down_proj"
  --pruning.calibration_samples N    windows or examples to calibrate on (128)
  --schedule.end_step N         prune gradually, until this step of training
  --stages LIST                 Shrink, Rotate, Prune, Learn, Train and Quantize in any order
  --stages.N.KEY VALUE          an argument of the stage at N, counting from 0

training:
  --trainer.max_steps N         0 prunes without fine-tuning; by default, one epoch
  --trainer.accelerator NAME    auto (default), cpu, cuda or mps; --trainer.devices N share the work
  --trainer.logger false        don't log to W&B
  --slurm.partition NAME        run as a Slurm job; also --slurm.time and submitit's other keys
  --seed_everything N           the seed (0)

results:
  --output_dir FOLDER           by default, runs/<model>-<method>-<hash>
{_EVALUATION}\
  --export.formats LIST         [safetensors], and any of packed, gguf, imatrix, onnx and onnx_int8

{_MORE}"""
_SCORE = f"""\
usage: prunelab {{command}} [MODEL] [--config FILE]... [--KEY=VALUE]...

{{summary}}

MODEL is a run's folder, a model's folder or a hub name. A run brings its own data and protocol, which flags
override. Given only a config, this scores its finished run if there is one, and else its model.network.

  prunelab {{command}} runs/example
  prunelab {{command}} distilbert/distilgpt2 --data.train=corpus.txt

model:
{_MODEL}
{_DATA}
scoring:
{_EVALUATION}
{_MORE}"""

SHORT_HELP = {"fit": _FIT, "estimate": _FIT, "validate": _SCORE, "test": _SCORE}
