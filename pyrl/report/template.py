"""The page, as a Jinja template. It has no script, and its policy lets it load nothing from outside."""

PAGE = """\
{% macro key(group) -%}
<span class="key" style="border-top: 3px {{ group.line }} var(--{{ group.colour[1:] }})"></span>
{%- endmacro %}
{% macro film(embedded) %}
{% set video, evaluation, content = embedded %}
<figure><video controls loop muted playsinline loading="lazy"
  src="data:video/mp4;base64,{{ content | base64 }}"></video>
<figcaption>
{% if video.succeeded is not none %}
{% set outcome = "success" if video.succeeded else "failure" %}
<b class="{{ outcome }}">{{ outcome | capitalize }}</b>
{% else %}
Episode
{% endif %}
at training step {{ evaluation.step | count }}<br>
{{ evaluation.folder.name }}, episode {{ video.episode }}, reward {{ "%.1f" % video.reward }}
</figcaption></figure>
{% endmacro %}
{% macro evaluation_table(pick) %}
<div class="scroll long"><table>
<tr><th>Run<th>Folder<th class="n">Step<th class="n">Episodes<th class="n">Success<th class="n">95% interval
<th class="n">At the end<th class="n">Reward<th class="n">Length
{% for group, run in members %}
{% for e in (run | headline if pick == "headline" else run.evaluations) %}
<tr><td class="name">{{ key(group) }}{{ run.name }}<td>{{ e.folder.name }}<td class="n">{{ e.step | count }}
<td class="n">{{ e.num | count }}<td class="n"><b>{{ e.success_rate | rate }}</b>
<td class="n">{{ e.success_interval and e.success_interval | map("rate") | join(" to ") }}
<td class="n">{{ e.success_at_end_rate | rate }}
<td class="n">{{ "%.2f ± %.2f" | format(e.mean_reward, e.std_reward) }}
<td class="n">{{ "%.1f" | format(e.mean_length) }}
{% endfor %}
{% endfor %}
</table></div>
{% endmacro %}
<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="{{ signature }}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
{% set subject = options.title or groups | map(attribute="label") | join(", ") %}
<title>pyrl report: {{ subject | truncate(80) }}</title>
<link rel="icon" href="data:,">
<style>
:root { color-scheme: light dark; --ink: #1c1c1c; --paper: #fff; --faint: #595959; --rule: #e6e6e6;
  --box: #f6f6f6; --alert: #fff4e0; --good: #00694d; --bad: #b03a00;
{% for colour in colours %} --{{ colour[1:] }}: {{ colour }};{% endfor %} }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e4e4; --paper: #16181c; --faint: #a8abb0;
  --rule: #33363c; --box: #202329; --alert: #382c12; --good: #4fd6ab; --bad: #ff9a66;
{% for colour, dark in colours.items() %} --{{ colour[1:] }}: {{ dark }};{% endfor %} } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1120px; margin: 0 auto; padding: 8px 20px 48px; overflow-wrap: break-word }
h2 { margin: 36px 0 8px; padding-bottom: 4px; border-bottom: 1px solid var(--faint) }
h3 { margin: 20px 0 4px; font-size: 1em }
.hint, figcaption { color: var(--faint); font-size: 14px; margin: 4px 0 }
.problem { background: var(--alert); border-left: 3px solid #e69f00; padding: 4px 10px; margin: 6px 0 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { text-align: left; padding: 4px 10px 4px 0; border-bottom: 1px solid var(--rule);
  vertical-align: top }
th { vertical-align: bottom }
.n { text-align: right; font-variant-numeric: tabular-nums }
td.n { white-space: nowrap }
.name, td code { overflow-wrap: anywhere }
.name, td:has(code) { min-width: 10em }
#configs td + td code { display: block; max-height: 7.5em; overflow-y: auto }
#configs td:first-child { white-space: nowrap }
.key { display: inline-block; width: 18px; margin-right: 6px; vertical-align: middle }
.swatch { display: block; height: 6px; margin-top: 3px; border-radius: 2px }
.legend { display: flex; flex-wrap: wrap; gap: 0 18px; margin: 0; padding: 0; list-style: none;
  font-size: 14px; overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr)); gap: 12px }
.charts img { width: 100% }
.bar { display: flex; height: 18px; min-width: 110px; border-radius: 3px; overflow: hidden }
.outcomes { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 24px }
.videos { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(230px, 100%), 1fr)); gap: 12px }
#runs, #evaluations, #time, #configs { content-visibility: auto; contain-intrinsic-size: auto 400px }
.long { max-height: 32em; overflow-y: auto }
.long th { position: sticky; top: 0; background: var(--paper) }
figure { margin: 0 }
video { width: 100%; background: #000; display: block }
.success { color: var(--good) } .failure { color: var(--bad) }
details { margin: 8px 0 } summary { cursor: pointer }
pre { background: var(--box); padding: 10px; overflow-x: auto; font-size: 13px }
</style>
<h1>{{ options.title or "pyrl report" }}</h1>

<section id="scores">
{% for name, table in tables %}
<h3>{{ "During training" if name is none else "On test episodes" }}{{ ": " ~ name if name else "" }}</h3>
<div class="scroll"><table>
<tr>{% for cell in table.header() %}
<th class="{{ 'n' if loop.index > table.text_columns else '' }}">{{ cell }}
{% endfor %}
{% for row in table.rows() %}
<tr><td class="name">{{ key(table.groups[loop.index0]) }}{{ row[0] }}
{% for cell in row[1:] %}<td class="{{ 'n' if loop.index >= table.text_columns else '' }}">{{ cell }}
{% endfor %}
{% endfor %}
</table></div>
{% for note in table.notes %}
<p class="problem">{{ note }}</p>
{% endfor %}
{% endfor %}
{% if tables %}
<p class="hint">A score is the mean ± the standard deviation over a group's runs, each at its
{{ "end" if options.at is none else "last value up to " ~ options.axes[0] ~ " %g" % options.at }}.
The interval is a bootstrap over those runs, and is too narrow when there are few.</p>
{% endif %}
</section>

<section id="curves">
<h2>Learning curves</h2>
{% if charts %}
<p class="hint">A group's thick line is the mean of its runs, and its band their
{{ {"interval": "95% bootstrap interval", "std": "standard deviation", "range": "range"}[options.band] }},
as far as all of them have come. Any thin lines are single runs. Wall time includes evaluations,
but not the recording or conversion of demonstrations. A step of BC is a gradient step.</p>
{% else %}
<p class="hint">No success or reward has been logged.</p>
{% endif %}
{% for chart in charts %}
<h3>{{ chart.title }}</h3>
<ul class="legend">
{% for group in chart.groups %}
<li>{{ key(group) }}{{ group.label }}{{ " (%d runs)" % group.runs | length if group.runs[1:] else "" }}</li>
{% endfor %}
</ul>
<div class="charts">
<img alt="{{ chart.title }} against steps" src="data:image/svg+xml;base64,{{ chart.by_step | base64 }}">
<img alt="{{ chart.title }} against wall time" src="data:image/svg+xml;base64,{{ chart.by_time | base64 }}">
</div>
{% endfor %}
</section>

<section id="videos">
<h2>Videos</h2>
{% if videos %}
<p class="hint">The newest recorded successes and failures of up to 12 runs. They are examples, not a sample.
<code>pyrl eval</code> films both kinds, if there are any.</p>
{% elif not videos_left_out %}
<p class="hint">No video was recorded.</p>
{% endif %}
{% for run, own in videos %}
<h3>{{ run.name }}</h3>
{% if own[0].video.succeeded is none %}
<div class="videos">{% for each in own %}{{ film(each) }}{% endfor %}</div>
{% else %}
<div class="outcomes">
{% for wanted in (true, false) %}
<div class="videos">
{% for each in own if each.video.succeeded == wanted %}{{ film(each) }}{% else %}
<p class="hint">No {{ "success" if wanted else "failure" }} was filmed.</p>
{% endfor %}
</div>
{% endfor %}
</div>
{% endif %}
{% endfor %}
{% if videos_left_out %}
<p class="hint">{{ videos_left_out }} video(s) did not fit within <code>--max-video-size</code>.</p>
{% endif %}
</section>

<section id="runs">
<h2>Runs</h2>
<div class="scroll long"><table>
<tr><th>Group<th>Run<th class="n">Seed<th class="n">Steps<th class="n">Wall time<th class="n">Ranks
<th class="n">Cores
{% for group, run in members %}
<tr><td class="name">{{ key(group) }}{{ group.label }}<td class="name">{{ run.name }}
<td class="n">{{ run.seed }}
<td class="n">{{ run.history.step | count }}
{%- if not run.is_finished %}
 of {{ run.plan.total_steps | count }}, unfinished
{% endif %}
<td class="n">{{ run.history.seconds | duration }}
{% if run.plan %}
<td class="n">{{ run.plan.ranks | length }} on {{ "CPU" if run.plan.ranks[0].device == "cpu" else "GPU" }}
<td class="n">{{ run.plan.ranks | sum(attribute="cores") }}
{% else %}
<td class="n">–<td class="n">–
{% endif %}
{% endfor %}
</table></div>
{% for _, run in members %}
{% for problem in run.problems %}
<p class="problem">{{ run.name }}: {{ problem }}</p>
{% endfor %}
{% endfor %}
</section>

<section id="evaluations">
<h2>Evaluations</h2>
{% if members | selectattr("1.evaluations") | list %}
<p class="hint">Each run's last evaluation during training, and of each test.
Success is the share of episodes that succeeded at any step.</p>
{{ evaluation_table("headline") }}
<details><summary>All evaluations</summary>{{ evaluation_table("all") }}</details>
{% else %}
<p class="hint">No run has been evaluated.</p>
{% endif %}
</section>

<section id="time">
<h2>Where the time went</h2>
{% if timed %}
<div class="scroll long"><table>
<tr><th>Run<th style="width: 25%">Share of the wall time
{% for phase in phases.values() %}
<th class="n">{{ phase.title }}<span class="swatch" style="background: {{ phase.colour }}"></span>
{% endfor %}
{% for run, shares in timed %}
<tr><td class="name">{{ run.name }}<td><div class="bar">
{% for name, phase in phases.items() if shares[name] %}
<span title="{{ phase.title }}: {{ (shares[name] * run.history.seconds) | duration }}"
  style="width: {{ '%.2f' % (100 * shares[name]) }}%; background: {{ phase.colour }}"></span>
{% endfor %}
</div>
{% for name in phases %}<td class="n">{{ shares[name] | share }}{% endfor %}

{% endfor %}
</table></div>
{% for group in groups[:4] if group.runs[0] | bottleneck %}
<p class="hint"><b>{{ group.runs[0].name }}</b>: {{ group.runs[0] | bottleneck }}</p>
{% endfor %}
{% else %}
<p class="hint">No time has been logged.</p>
{% endif %}
</section>

<section id="configs">
<h2>Config differences</h2>
{% if differences %}
<div class="scroll"><table>
<tr><th>Key{% for group in configured %}<th class="name">{{ key(group) }}{{ group.label }}{% endfor %}

{% for name, values in differences | dictsort %}
<tr><td><code>{{ name }}</code>{% for value in values %}<td><code>{{ value | setting }}</code>{% endfor %}

{% endfor %}
</table></div>
{% else %}
<p class="hint">There are none{{ " but for the seed" if configured and configured[0].runs[1:] else "" }}.</p>
{% endif %}
{% for group in configured %}
<details><summary>The whole config of {{ group.runs[0].name }}</summary>
<pre>{{ group.runs[0].config | source }}</pre></details>
{% endfor %}
</section>

</html>
"""
