"""What routing replay and the balancing loss add to a call's price."""

from dataclasses import replace

import numpy as np

from search.estimate.options import Options
from search.estimate.passes import inference_pass
from search.estimate.stages import StageCosts
from search.plan.graph import Kind
from search.plan.routing_replay import record_bytes

# The fp32 [tokens, experts] that the balancing loss's gradient takes to compute.
_BALANCING_TEMPORARIES = 4


def with_routing(stages: StageCosts, options: Options) -> Options:
    problem, call, spec, layout = stages.problem, stages.call, stages.spec, stages.layout
    train, limits = problem.config.train, options.micro_batch_tokens
    balances = call.kind is Kind.TRAIN and train.router_aux_loss_coef and spec.experts
    if not (balances or call.records or call.replays):
        return options
    own = problem.samples(call).part(problem.minibatches(call)).replica(layout.dp)
    batches = own.micro_batches(limits)
    tokens, seconds = batches.max_tokens, options.seconds
    if call.records:  # A chunk of prefill, or a round of decoding.
        running = min(own.count * (problem.graph.staleness.max_age + 1), problem.sizes.max_num_seqs)
        chunk = np.minimum(limits, running * (own.prompts.max + own.responses.max))
        tokens = np.maximum(chunk, running * layout.pp * problem.sizes.round_steps)
    # A stage holds its own layers' records, for up to pp micro-batches. Recording holds the
    # routers' int32 choices too, and stacks them.
    size = (9.0 if call.records else 2.0) * record_bytes(call, spec) * tokens
    if balances and spec.experts:
        # A layer that is not recomputed keeps the router's logits.
        keeps = ~options.recompute | np.asarray(options.recompute_above, bool)
        layers = np.where(keeps, stages.layers[0] * layout.pp, 1) + _BALANCING_TEMPORARIES
        size = size + 4 * spec.experts.count * layers * tokens
        batches = stages.fed(batches)
        one_pass = stages.pipelined(stages.times(*inference_pass(stages, batches)), batches)
        seconds = seconds + one_pass * train.minibatches * train.epochs
    return replace(options, seconds=seconds, work=options.work + size[:, None])
