//go:build linux

package lanes

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
)

// A dial that is out of descriptors waits for a lane that may yet leave, and for no other.
func TestShedWaitsOnlyForLanesThatCanLeave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ticket, err := Take(t.Context(), Request{Cost: link.Cost{Descriptors: 1}})
		if err != nil {
			t.Fatal(err)
		}
		start := time.Now()
		time.AfterFunc(shedWithin/2, ticket.Cancel)
		if freed := Shed(); !freed || time.Since(start) < shedWithin/2 {
			t.Errorf("with a lane whose set-up fails, Shed gave %v after %v", freed, time.Since(start))
		}

		if ticket, err = Take(t.Context(), Request{Cost: link.Cost{Descriptors: 1}}); err != nil {
			t.Fatal(err)
		}
		ticket.Keep()
		start = time.Now()
		if freed := Shed(); freed || time.Since(start) > 0 {
			t.Errorf("with a lane for life, Shed gave %v after %v", freed, time.Since(start))
		}
		if ticket.Cancel(); Used() != (link.Cost{}) || sheddable() != 0 {
			t.Errorf("left over: %+v, and %d descriptors that can be shed", Used(), sheddable())
		}
	})
}
