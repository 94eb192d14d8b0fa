<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="keelmq-conformance" tests="{{ report.cases.len() }}" failures="{{ report.summary.failed }}" time="{{ "{:.3}"|format(report.seconds) }}">
{%- for part in report.parts() %}
  <testsuite name="MQTT {{ part.version }}" tests="{{ part.cases.len() }}" failures="{{ part.case_counts.failed }}" errors="0" skipped="{{ part.case_counts.skipped }}">
  {%- for case in part.cases %}
    <testcase classname="MQTT {{ part.version }}" name="{{ case.name }}" time="{{ "{:.3}"|format(case.seconds) }}">
    {%- match case.outcome %}
    {%- when Outcome::Failed %}<failure message="{{ case.detail }}">{{ case }}</failure>
    {%- when Outcome::Skipped %}<skipped message="{{ case.detail }}"/>
    {%- when Outcome::Lenient %}<system-out>{{ case }}</system-out>
    {%- when Outcome::Passed %}
    {%- endmatch -%}
    </testcase>
  {%- endfor %}
  </testsuite>
{%- endfor %}
</testsuites>
