checks:
  - name: greeting
    turn: 1
    exact: I am here and ready to help!
  - name: no markdown
    not_pattern: '[*#`]'
  - name: quick
    max_latency_s: 1.5
    min_pass_rate: 0.95
  - name: cheap
    per: call
    max_cost_usd: 0.50
