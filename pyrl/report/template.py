"""The page, as a Jinja template. It has no script, and its policy lets it load nothing from outside."""

PAGE = """\
{% macro key(group) -%}
<span class="key" style="border-top: 3px {{ group.line }} {{ group.colour }}"></span>
{%- endmacro %}
{% macro evaluation_table(pick) %}
<div class="scroll"><table>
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
<title>pyrl report: {{ groups | map(attribute="label") | join(", ") | truncate(80) }}</title>
<link rel="icon" href="data:,">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 1120px;
  margin: 0 auto; padding: 8px 20px 48px; overflow-wrap: break-word }
h2 { margin: 36px 0 8px; padding-bottom: 4px; border-bottom: 1px solid #ccc }
h3 { margin: 20px 0 4px; font-size: 1em }
.hint, figcaption { color: #595959; font-size: 14px; margin: 4px 0 }
.problem { background: #fff4e0; border-left: 3px solid #e69f00; padding: 4px 10px; margin: 6px 0 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { text-align: left; padding: 4px 10px 4px 0; border-bottom: 1px solid #e6e6e6; vertical-align: top }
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
.videos { display: grid; grid-template-columns: repeat(auto-fill, minmax(230px, 1fr)); gap: 12px }
figure { margin: 0 }
video { width: 100%; background: #000; display: block }
.success { color: #00694d } .failure { color: #b03a00 }
details { margin: 8px 0 } summary { cursor: pointer }
pre { background: #f6f6f6; padding: 10px; overflow-x: auto; font-size: 13px }
</style>
<h1>pyrl report</h1>

<section id="runs">
<div class="scroll"><table>
<tr><th>Group<th>Run<th class="n">Seed<th class="n">Steps<th class="n">Wall time<th class="n">Ranks
<th class="n">Cores
{% for group, run in members %}
<tr><td class="name">{{ key(group) }}{{ group.label }}<td class="name">{{ run.name }}
<td class="n">{{ run.seed }}
<td class="n">{{ run.history.step | count }}
{%- if run.plan and run.history.step < run.plan.total_steps %}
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

<section id="curves">
<h2>Learning curves</h2>
{% if charts %}
<p class="hint">Runs that differ only in their seed form a group. Its thick line is their mean and its band
their range, as far as all of them have come; thin lines are single runs. Wall time includes evaluations,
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

<section id="evaluations">
<h2>Evaluations</h2>
{% if members | selectattr("1.evaluations") | list %}
<p class="hint">Each run's last evaluation during training, and those of <code>--evaluation</code>.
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
<div class="scroll"><table>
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
{% for group in groups if group.runs[0] | bottleneck %}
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

<section id="videos">
<h2>Videos</h2>
{% if videos %}
<p class="hint">The newest recorded successes and failures of each run. They are examples, not a sample.</p>
{% elif not videos_left_out %}
<p class="hint">No video was recorded.</p>
{% endif %}
{% for run, own in videos %}
<h3>{{ run.name }}</h3>
<div class="videos">
{% for video, evaluation, content in own %}
<figure><video controls loop muted playsinline src="data:video/mp4;base64,{{ content | base64 }}"></video>
<figcaption>
{% if video.succeeded is not none %}
{% set outcome = "success" if video.succeeded else "failure" %}
<b class="{{ outcome }}">{{ outcome | capitalize }}</b>
{% else %}
EpisodeResult
{% endif %}
at training step {{ evaluation.step | count }}<br>
{{ evaluation.folder.name }}, episode {{ video.episode }}, reward {{ "%.1f" % video.reward }}
</figcaption></figure>
{% endfor %}
</div>
{% endfor %}
{% if videos_left_out %}
<p class="hint">{{ videos_left_out }} video(s) did not fit within <code>--max-video-size</code>.</p>
{% endif %}
</section>
</html>
"""
