"""Gives command lines to gcloud's own parser, runs none of them, and prints those that it refuses.

It needs gcloud's libraries on its path, and a JSON list of command lines as its input.
"""

import json
import sys

from googlecloudsdk import gcloud_main
from googlecloudsdk.core.resource import resource_filter, resource_printer

parser = gcloud_main.CreateCLI([]).top_element._parser
refused = []
for words in json.load(sys.stdin):
    try:
        parsed = parser.parse_args(words)
    except SystemExit:
        refused.append(words)
        continue
    if parsed.format:
        resource_printer.Printer(parsed.format)
    if "--filter" in parsed.GetSpecifiedArgNames():
        resource_filter.Compile(parsed.filter)
print(json.dumps(refused))
