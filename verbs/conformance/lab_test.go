//go:build linux

package conformance_test

import (
	"testing"

	"github.com/ringlane/ringlane/internal/labtest"
	"github.com/ringlane/ringlane/internal/leaktest"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

func TestLabSoftRoCEConforms(t *testing.T) {
	labtest.Need(t)
	leaktest.Check(t)
	c, err := verbs.Open(labtest.Device())
	if err != nil {
		t.Fatal(err)
	}
	for _, check := range conformance.Checks() {
		t.Run(check.Name, func(t *testing.T) {
			if err := check.Run(t.Context(), c); err != nil {
				t.Error(err)
			}
		})
	}
	if err := c.Close(); err != nil {
		t.Fatal(err)
	}
	labtest.Self.AwaitIdle(t)
}
