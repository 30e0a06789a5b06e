"""Print docs/settings.md from the settings' own docstrings: `python docs/make_settings.py > docs/settings.md`."""

import json
from typing import Literal, get_args, get_origin

from bfdet_ray.config import settings

print("""# Settings

Settings come from a YAML file, then from `key=value` arguments. A file takes the settings of those that it
`extends`, and states its differences. Paths are relative to the working directory, and `extends` to its file.
A list is `a,b,c` or `[a, b, c]`, and `null` restores the default. Letter case and underscores in class names do not
matter. Equation numbers are the paper's; see [the method](method.md).

| Key | Default | Meaning |
|---|---|---|""")
for key, field in settings():
    if field.is_required() or field.default_factory:
        default = "required" if field.is_required() else "as described"
    else:
        default = f"`{json.dumps(field.default).strip(chr(34))}`"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
    print(f"| `{key}` | {default} | {' '.join(field.description.split())}{listed} |")
