"""The tables of options, against the public functions and against the schemas that saved programs use."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import seqkern as sk
import seqkern.torch
from seqkern import _native, _tables
from seqkern._options import Kind, Option, Table
from seqkern._torch.options import OperatorWithOptions, Schema
from seqkern._torch.registration import Derivative

FUNCTIONS = {
    "attention": _tables.ATTENTION,
    "attention_backward": _tables.ATTENTION,
    "longformer_attention": _tables.LONGFORMER,
    "longformer_attention_backward": _tables.LONGFORMER,
    "softmax": _tables.SOFTMAX,
    "softmax_backward": _tables.SOFTMAX,
    "linear_cross_entropy": _tables.LINEAR_CROSS_ENTROPY,
    "linear_cross_entropy_backward": _tables.LINEAR_CROSS_ENTROPY,
    "matmul": _tables.MATMUL,
    "matmul_backward": _tables.MATMUL_BACKWARD,
    "ctc_loss": _tables.CTC_LOSS,
    "ctc_align": _tables.CTC_ALIGN,
    "ctc_greedy_decode": _tables.CTC_GREEDY_DECODE,
}
# What a function converts before it hands it on. Each other option gets its own name as its value.
CONVERTED = {"dtype": ("float16", 9), "normalize": (False, False)}
RELEASED = (Path(__file__).parent / "released_schemas.txt").read_text().splitlines()


class InterceptedError(Exception):
    pass


def intercept(*arguments):
    raise InterceptedError([argument for argument in arguments if isinstance(argument, tuple)][-1])


@pytest.mark.parametrize(("name", "table"), FUNCTIONS.items(), ids=FUNCTIONS)
def test_a_function_passes_each_option_in_its_tables_order(monkeypatch, name, table):
    function = getattr(sk, name)
    parameters = inspect.signature(function).parameters
    if name == "attention_backward":  # It takes the forward's options, whichever they are.
        parameters = inspect.signature(sk.attention).parameters | parameters
        del parameters["options"]
    given = {key: np.zeros(1) for key, parameter in parameters.items() if parameter.default is parameter.empty}
    pairs = {key: CONVERTED.get(key, (key, key)) for key in table.names if key in parameters}
    monkeypatch.setattr(_native, name, intercept)
    with pytest.raises(InterceptedError) as caught:
        function(**given | {key: value for key, (value, _) in pairs.items()})
    (options,) = caught.value.args
    assert options == tuple(pairs[row.name][1] if row.name in pairs else row.default for row in table.rows)
    for row in table.added:
        assert row.name not in parameters or parameters[row.name].default == row.default


@pytest.mark.parametrize("released", RELEASED, ids=lambda schema: schema.partition("(")[0])
def test_a_released_schema_only_gains_last_arguments_with_defaults(released):
    name, arguments, results = re.fullmatch(r"seqkern::(\w+)\((.*)\) -> (.*)", released).groups()
    today = str(getattr(torch.ops.seqkern, name).default._schema)
    assert re.fullmatch(rf"seqkern::{name}\({re.escape(arguments)}(, [^,]+=[^,]+)*\) -> {re.escape(results)}", today)


def test_an_added_option_goes_last_and_may_have_a_gradient():
    table = Table("grown", Option("log", Kind.FLAG), added=[Option("gain", Kind.REALS, has_gradient=True, default=2.0)])
    schema = Schema(table)

    def run(x, _extra, options):
        return x * table.get(options, "gain")

    def keep(arguments, _result):
        held, rest = schema.hold(arguments[-1])
        return (arguments[0], *held), rest

    def find(saved, rest, needed, dout):
        x, *held = saved
        return dout * table.get(schema.restore(held, rest), "gain"), dout * x if needed[1] else None

    derivative = Derivative(keep, find)
    operator = OperatorWithOptions(
        "grown",
        run,
        run,
        inputs="Tensor x",
        options=schema,
        extras="int extra",
        results="Tensor",
        derivative=derivative,
    )
    x, gain = torch.tensor([3.0], requires_grad=True), torch.tensor([5.0], requires_grad=True)
    saved_program = torch.ops.seqkern.grown(x, False, 0)
    assert (saved_program, *torch.autograd.grad(saved_program, x)) == (6, 2)
    options = table.make(gain=gain)
    for result in (operator(x, 0, options), operator.record((x * gain).detach(), (x,), options)):
        assert (result, *torch.autograd.grad(result, (x, gain))) == (15, 5, 3)
