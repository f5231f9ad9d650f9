"""Check that the bot opened each session with its greeting."""

from collections import Counter
from typing import Annotated

import typer

from turntape.analysis import Analysis, Filter
from turntape.bot.settings import ProviderSettings
from turntape.cli import run_app
from turntape.cli._format import format_percent, print_json, print_lines, sanitize_line
from turntape.cli._options import JsonOption, add_filter_options, report_no_sessions
from turntape.core.settings import Settings
from turntape.evals.greeting import GreetingResult, check_greetings
from turntape.evals.judge import Judge, JudgeSettings

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
@add_filter_options
def check_sessions(
    settings: Settings,
    analysis: Analysis,
    session_filter: Filter,
    no_api: Annotated[
        bool, typer.Option("--no-api", help="Compare normalised text, without an LLM.")
    ] = False,
    greeting: Annotated[
        str | None, typer.Option(help="The expected text. Defaults to TURNTAPE_GREETING.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Use an LLM to judge whether each session's first turn is the exact greeting, ignoring punctuation.

    Exit status: 2 if the judge failed. To fail a build on a wrong greeting, use `turntape eval`.
    """
    greeting = greeting or settings.get_section(ProviderSettings).greeting
    if not no_api and settings.get_section(JudgeSettings).select_provider():
        judge = Judge(analysis, settings)
        method = f"Judged by {judge.model}."
    else:
        judge = None
        reason = "--no-api" if no_api else "no OpenAI or Anthropic API key is set"
        method = f"Comparing normalised text, with no LLM ({reason})."
    if not as_json:
        print_lines(sanitize_line(f'Greeting: "{greeting}"'), sanitize_line(method), "")
    results = []
    for result in check_greetings(analysis, session_filter, greeting, judge):
        results.append(result)
        if not as_json:
            print_lines(sanitize_line(f"{result.session_id}: {format_result(result)}"))
    counts = Counter(result.outcome for result in results)
    decided_count = counts["pass"] + counts["fail"]
    pass_rate = counts["pass"] / decided_count if decided_count else None
    if as_json:
        print_json(
            {
                "method": method,
                "total": len(results),
                "correct": counts["pass"],
                "incorrect": counts["fail"],
                "errors": counts["error"],
                "share": pass_rate,
                "sessions": results,
            }
        )
    elif results:
        print_lines(
            "", f"Total: {len(results)}", f"Correct: {counts['pass']}", f"Incorrect: {counts['fail']}"
        )
        if counts["error"]:
            print_lines(f"Errors: {counts['error']}")
        print_lines(f"Percentage correct: {format_percent(pass_rate)}")
    else:
        report_no_sessions(analysis, session_filter)
    raise typer.Exit(2 if counts["error"] else 0)


def format_result(result: GreetingResult) -> str:
    if result.outcome == "pass":
        return "EXACT"
    if result.outcome == "fail":
        return f'NOT EXACT  "{result.said or ""}"'
    return f"ERROR  {result.reason}"


if __name__ == "__main__":
    run_app(app)
