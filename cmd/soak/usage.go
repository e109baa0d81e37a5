//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
)

// gauges are what must level off. Each may grow by a quarter, plus its slack.
var gauges = [...]struct {
	name  string
	slack int
}{{"MiB resident", 32}, {"descriptors", 16}, {"mappings", 64}}

// A usage holds one reading of each gauge.
type usage [len(gauges)]int

func (u usage) String() string {
	return fmt.Sprintf("%d %s, %d %s, %d %s", u[0], gauges[0].name, u[1], gauges[1].name, u[2], gauges[2].name)
}

func measure(pid int) (usage, error) {
	dir := fmt.Sprintf("/proc/%d/", pid)
	statm, statmErr := os.ReadFile(dir + "statm")
	descriptors, descriptorsErr := os.ReadDir(dir + "fd")
	maps, mapsErr := os.ReadFile(dir + "maps")
	var size, resident int
	_, scanErr := fmt.Sscan(string(statm), &size, &resident)
	u := usage{resident * os.Getpagesize() >> 20, len(descriptors), bytes.Count(maps, []byte("\n"))}
	return u, errors.Join(statmErr, descriptorsErr, mapsErr, scanErr)
}

// levelsOff compares the lowest readings of the last quarter with the highest of the first half.
// Traffic moves the readings up and down, but only a leak lifts the troughs above the early peaks.
func levelsOff(who string, history []usage) error {
	var errs []error
	for g, gauge := range gauges {
		readings := make([]int, len(history))
		for i, u := range history {
			readings[i] = u[g]
		}
		early, late := slices.Max(readings[:len(readings)/2]), slices.Min(readings[len(readings)*3/4:])
		if late > early+early/4+gauge.slack {
			errs = append(errs, fmt.Errorf("%s grew from at most %d to at least %d %s", who, early, late, gauge.name))
		}
	}
	return errors.Join(errs...)
}
