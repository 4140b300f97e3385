"""A .tfvars file as text, lists and mappings, like any YAML that we read."""

from collections.abc import Container
from typing import Any

from slurm_tpu.config.document import MAX_DEPTH
from slurm_tpu.config.importers.cluster import Settings
from slurm_tpu.config.importers.expressions import TFVARS, Scope, Unknown
from slurm_tpu.config.problems import ConfigError, Problem, key_path
from slurm_tpu.errors import UsageError


def parse_tfvars(data: bytes, source: str) -> Any:
    try:
        import hcl2
        from lark.exceptions import LarkError
    except ImportError:
        raise UsageError(
            "reading .tfvars needs an extra: pip install 'slurm-tpu[tfvars]'"
        ) from None
    options = hcl2.SerializationOptions(
        with_comments=False, preserve_heredocs=False, strip_string_quotes=True
    )
    try:
        variables = hcl2.loads(data.decode("utf-8-sig"), serialization_options=options)
    except UnicodeDecodeError:
        raise ConfigError(Problem(source, 0, "", "not UTF-8, as Terraform requires")) from None
    except (LarkError, RuntimeError) as error:
        line = max(getattr(error, "line", 0), 0)
        cause = f"not valid HCL: {str(error).splitlines()[0]}"
        raise ConfigError(Problem(source, line, "", cause)) from None
    return _as_text(variables, source, "", 0)


def evaluated(variables: Settings, needed: Container[str], source: str) -> Settings:
    """Returns the variables with the needed ones' expressions worked out, or raises ConfigError."""
    scope, known, problems = Scope(TFVARS, {}), dict(variables), []
    for name in (name for name in variables if name in needed):
        try:
            known[name] = scope.value(variables[name])
        except Unknown as unknown:
            fix = "write its value in place of the expression"
            problems.append(Problem(source, 0, name, str(unknown), fix))
    if problems:
        raise ConfigError(*problems)
    return known


def _as_text(value: Any, source: str, path: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ConfigError(Problem(source, 0, "", f"nested deeper than the limit of {MAX_DEPTH}"))
    if isinstance(value, dict):
        return {
            str(key): _as_text(item, source, key_path(path, str(key)), depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_as_text(item, source, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, float) and path.endswith("tf_version"):
        cause = "as a number, 2.10 cannot be told from 2.1"
        raise ConfigError(Problem(source, 0, path, cause, "put the version in quotes"))
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else str(value)
