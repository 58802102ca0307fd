"""Reshard's commands. Run one as `python -m toolkit.COMMAND`; each has --help.

launch      check the input, profile, search a plan, and train
plan        search or price a plan, and submit nothing
status      where a run, a sweep or a campaign stands
stop        have any of these save and stop
export      write a checkpoint's models for transformers, with no job
report      write report.html for a run, a sweep or a campaign
wandb_sync  send runs' metrics to Weights & Biases, as from a login node
campaign    run a grid of launches, and compare their learning or their speed
doctor      test a site, and write its site file
gpu_check   test the CUDA path on one GPU
"""

from toolkit.terminal import cli

parser = cli.parser_for("", __doc__)
parser.parse_known_args()
print(__doc__, end="")
