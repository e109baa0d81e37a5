//go:build linux

package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ringlane/ringlane/bench/internal/results"
)

const (
	maxRounds   = 1000
	maxDuration = time.Hour
)

// A contest is one case on each link that will run it.
type contest struct {
	specs    []spec
	baseline string
	duration time.Duration
}

// plan turns the command line into contests, and refuses any flag that would have no effect.
func (cfg *config) plan() ([]contest, error) {
	if cfg.rounds > maxRounds || cfg.duration > maxDuration {
		return nil, fmt.Errorf("-rounds must not exceed %d, nor -time %v", maxRounds, maxDuration)
	}
	var contests []contest
	var all []spec
	for _, c := range cfg.cases() {
		t := spec{Case: c}.test()
		next := contest{baseline: "net-tcp", duration: cmp.Or(cfg.duration, t.duration, defaultDuration)}
		if t.datagrams {
			next.baseline = "net-udp"
		}
		for _, l := range links {
			s := spec{Case: c, Link: l.name}
			if _, ok := s.driver(); !ok || !cfg.wants(l, t) {
				continue
			}
			if err := s.check(); err != nil {
				return nil, err
			}
			if l.name == cfg.baseline {
				next.baseline = l.name
			}
			next.specs = append(next.specs, s)
		}
		if next.specs == nil {
			return nil, fmt.Errorf("none of -links runs %v", c)
		}
		contests, all = append(contests, next), append(all, next.specs...)
		if len(all) > results.MaxResults {
			return nil, fmt.Errorf("that is over %d rows; sweep less at once", results.MaxResults)
		}
	}
	return contests, cfg.checkUse(all)
}

// wants reports whether the command line asks for the test on the link.
func (cfg *config) wants(l link, t test) bool {
	switch {
	case slices.Contains(cfg.links, l.name), l.name == cfg.baseline:
		return true
	case l.name == otherLink:
		return cfg.other != ""
	case cfg.allLinks:
		return cfg.command != "client" || !l.oneHost()
	}
	return cfg.links == nil && (!l.optional || l.name == autoLink && t.dials)
}

func (cfg *config) checkUse(all []spec) error {
	some := func(f func(spec) bool) bool { return slices.ContainsFunc(all, f) }
	for _, name := range append(slices.Clone(cfg.links), cfg.baseline) {
		if name != "" && !some(func(s spec) bool { return s.Link == name }) {
			return fmt.Errorf("link %q runs none of the chosen tests", name)
		}
	}
	switch {
	case cfg.command == "client" && some(func(s spec) bool { return s.link().oneHost() }):
		return errors.New("the links ucx, machine and other run only on one host: leave out client")
	case cfg.other == "" && some(func(s spec) bool { return s.Link == otherLink }):
		return errors.New("the link other needs -other FILE, which names another build of bench")
	case cfg.other != "" && !some(func(s spec) bool { return s.Link == otherLink }):
		return errors.New("-other applies to none of the chosen tests")
	case cfg.paces != nil && !some(func(s spec) bool { return s.Pace > 0 }):
		return errors.New("-pace applies to none of the chosen tests")
	case cfg.conns != nil && !some(func(s spec) bool { return !s.test().single }):
		return errors.New("-conns applies to none of the chosen tests")
	case cfg.drops != nil && !some(func(s spec) bool { return s.test().drops != nil }):
		return errors.New("-loss applies only to -tests fanout")
	}
	return nil
}

func (cfg *config) cases() []results.Case {
	names := cfg.tests
	switch {
	case names != nil:
	case cfg.paces != nil:
		names = []string{"latency"}
	case cfg.sizes != nil:
		names = []string{"latency", "bulk"} // at one size, rate and bulk are the same work
	default:
		names = defaultTests
	}
	var cases []results.Case
	for _, name := range names {
		c := results.Case{Test: name}
		t := spec{Case: c}.test()
		paces := []int{0}
		if t.paced {
			paces = firstOf(cfg.paces, t.paces, paces)
		}
		conns := firstOf(cfg.conns, t.conns, []int{1})
		if t.single {
			conns = []int{1}
		}
		drops := []float64{0}
		if t.drops != nil {
			drops = firstOf(cfg.drops, t.drops)
		}
		for _, c.Drop = range drops {
			for _, c.Conns = range conns {
				for _, c.Size = range firstOf(cfg.sizes, []int{t.size}) {
					for _, c.Pace = range paces {
						if len(cases) > results.MaxResults {
							return cases // which plan refuses
						}
						if !slices.Contains(cases, c) {
							cases = append(cases, c)
						}
					}
				}
			}
		}
	}
	return cases
}

func firstOf[T any](lists ...[]T) []T {
	return lists[slices.IndexFunc(lists, func(l []T) bool { return l != nil })]
}
