import hal.conformance

test_conformance = hal.conformance.suite("example")
