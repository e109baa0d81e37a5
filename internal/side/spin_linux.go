package side

import (
	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/transport"
)

// A Spinner polls a condition as the streams do before they sleep. One
// goroutine at a time may use it.
type Spinner struct {
	policy *wait.Policy
	waiter wait.Waiter
}

type condition func() bool

func (c condition) Ready() bool { return c() }

// NewSpinner returns a spinner for a condition that does not block. The zero
// mode stands for RINGLANE_WAIT, as in [transport.Options].
func NewSpinner(mode transport.WaitMode, ready func() bool) (*Spinner, error) {
	name := [...]string{transport.WaitAdaptive: "adaptive", transport.WaitBusy: "busy", transport.WaitSleep: "sleep"}[mode]
	modes := map[string]wait.Mode{"adaptive": wait.Adaptive, "busy": wait.Busy, "sleep": wait.Sleep}
	var cores wait.Cores
	// The connection has reported any fault in these variables.
	if mode == 0 {
		_ = units.Env(&name, "RINGLANE_WAIT", func(s string) (string, error) { return units.ParseName(s, "adaptive", "busy", "sleep") })
	}
	_ = units.Env(&cores.Chosen, "RINGLANE_POLL_CORES", units.ParseCores)
	policy, err := wait.NewPolicy(modes[name], cores)
	if err != nil {
		return nil, err
	}
	return &Spinner{policy, policy.Waiter(condition(ready))}, nil
}

// Spin reports whether the condition came true. If not, the caller should ask
// for a wake-up, look again and sleep. With [transport.WaitBusy] it never gives up.
func (s *Spinner) Spin() bool { return s.waiter.Wait() }

// Close releases the spinner, which must not be spinning.
func (s *Spinner) Close() { s.policy.Close() }
