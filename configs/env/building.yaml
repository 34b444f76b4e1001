# A year of a heated building's raw log, under PI control, generated on first use. The simulator plays one week.
id: rrl.envs.building:rrl/Building-v0
dataset: rrl/building/year-v0
columns:
  time: Timestamp
  observation: [TT-101.PV, TT-900.PV, RT-901.PV, TARIFF.PV, OCC-101.ST, TIC-101.SP, FV-101.ZT]
  action: FV-101.OP
exogenous: [TT-900.PV, RT-901.PV, TARIFF.PV, OCC-101.ST]
setpoints: [TIC-101.SP]
actuator: [FV-101.ZT]
missing: {markers: [Bad], hold: 3}
limits: {low: 0, high: 100, rate: 10}
reward: >-
  -0.05 * `TARIFF.PV` * `FV-101.OP`
  - 0.3 * max(0, 16 + 4 * `OCC-101.ST` - next(`TT-101.PV`)) ** 2
  - 0.3 * `OCC-101.ST` * max(0, next(`TT-101.PV`) - 24) ** 2
baseline: "`TIC-101.MODE` == 'AUTO'"
constraints:
  warm_enough: "next(`TT-101.PV`) >= 15 + 4.5 * `OCC-101.ST`"
