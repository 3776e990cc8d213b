"""The options that several commands share."""

from typing import Annotated

from typer import Option

from roleq_cli.ternary.roles import AxisRule

Json = Annotated[bool, Option("--json", help="Print one JSON document instead of text.")]
Force = Annotated[bool, Option("--force", help="Replace an existing output.")]
Output = Annotated[str | None, Option("--output", "-o", metavar="OUT", help="Where to write.")]
Threads = Annotated[int | None, Option(min=1, max=1024, metavar="N", help="CPU threads.", show_default="all cores")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="The seed of every random choice.")]
Axis = Annotated[AxisRule, Option(case_sensitive=False, help="Put scales on the role's axis, or all on one.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N.", show_default="cuda if there is one")]
