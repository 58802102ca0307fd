"""TRL's own tool loop, on turns that were sampled elsewhere."""

import asyncio
import inspect
from threading import Thread
from types import SimpleNamespace


def trl_episode(model, tools, messages, turns, *, limit, max_turns=None, first=None, **variables):
    """The prompt's ids, and the answer's ids, mask and messages. `first` is turn 0, parsed."""
    from transformers import AutoTokenizer
    from trl import GRPOTrainer
    from trl import chat_template_utils as templates

    tokenizer = templates.add_response_schema(AutoTokenizer.from_pretrained(model))
    keeps_prefix = templates.is_chat_template_prefix_preserving(tokenizer)
    template = None if keeps_prefix else templates.get_training_chat_template(tokenizer)
    loop, later = asyncio.new_event_loop(), iter(turns[1:])
    Thread(target=loop.run_forever, daemon=True).start()
    by_kind = [
        [{each.__name__: each for each in tools if inspect.iscoroutinefunction(each) == awaited}]
        for awaited in (False, True)
    ]
    trainer = object.__new__(GRPOTrainer)
    vars(trainer).update(
        processing_class=tokenizer,
        _tokenizer=tokenizer,
        chat_template=template,
        chat_template_kwargs=variables,
        eos_token_ids=[tokenizer.eos_token_id],
        tools=tools,
        _sync_tool_dicts=by_kind[0],
        _async_tool_dicts=by_kind[1],
        async_loop=loop,
        environment_factories=None,
        max_completion_length=limit,
        max_tool_calling_iterations=max_turns or limit,
        model=SimpleNamespace(config=SimpleNamespace(max_position_embeddings=1 << 20)),
        use_vllm=False,
        _is_vlm=False,
        _generate_single_turn=lambda *_, **__: ([list(next(later, [0]))], None, None),
    )
    options = {"tools": tools, "chat_template": template, "add_generation_prompt": True}
    prompt = tokenizer.apply_chat_template(messages, return_dict=False, **options, **variables)
    first = first or templates.parse_response(tokenizer, turns[0], prefix=prompt, tools=tools)
    [mask], [completion], [ids], *_ = trainer._tool_call_loop(
        [list(messages)], [prompt], [list(turns[0])], [[first]], None, None, None, {}
    )
    loop.call_soon_threadsafe(loop.stop)
    return prompt, ids, mask, completion
