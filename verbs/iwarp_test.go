//go:build linux

package verbs_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/verbstest"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

// The lab's device is Soft-iWARP under `lab test -d siw`, and otherwise Soft-RoCE.
func TestLabIWARPOrRoCECapabilities(t *testing.T) {
	labtest.Need(t)
	leaktest.Check(t)
	c := verbstest.Own(verbs.Open(labtest.Device()))(t)
	want := map[string]conformance.Capabilities{"siw": {MaxInline: 80}, "rxe": {WriteImm: true, MaxInline: 256}}[labtest.Driver()]
	if got, err := conformance.Probe(t.Context(), c); got != want || err != nil {
		t.Fatalf("got %+v, %v; want %+v", got, err, want)
	}
	if !c.Device().IWARP {
		return // TestLabRXE runs the suite
	}
	absent := []string{"immediate data", "atomics", "unreliable connection", "datagrams", "multicast attach", "solicited events", "receiver not ready"}
	for _, check := range conformance.Checks() {
		err := check.Run(t.Context(), c)
		if slices.Contains(absent, check.Name) != errors.Is(err, errors.ErrUnsupported) || err != nil && !errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("%s: %v", check.Name, err)
		}
	}
}
