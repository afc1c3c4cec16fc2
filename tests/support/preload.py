"""Imported once by the fork server, so that no test pays for the imports again."""

import importlib

from zerotune import cli

cli._quieten_libraries()
for command in cli.COMMANDS:
    importlib.import_module(f"zerotune.commands.{command}")
importlib.import_module("transformers.models.llama.modeling_llama")
importlib.import_module("torch._dynamo")
importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
