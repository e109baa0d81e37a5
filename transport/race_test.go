//go:build linux && race

package transport_test

const raceEnabled = true
