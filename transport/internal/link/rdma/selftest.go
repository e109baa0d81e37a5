//go:build linux

package rdma

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

const (
	// selfTestTimeout bounds the test of a device that completes nothing.
	selfTestTimeout = 10 * time.Second
	// A failure stands for a while only, since its cause may be a port that was
	// down. The time doubles with each failure in a row.
	firstRetest = 2 * time.Second
	lastRetest  = time.Minute
	// shortageRetest is the time after a shortage, which says nothing about the device.
	shortageRetest = 100 * time.Millisecond
)

// A selfTest is one run of the loopback test.
type selfTest struct {
	// pause is how long the last failure in a row stood, or 0.
	pause time.Duration
	done  chan struct{}

	// These are set before done is closed.
	caps    conformance.Capabilities
	err     error
	expires time.Time
}

// selfTests holds each device's latest test. A device that comes back after
// removal has a new index, and so is tested again.
var selfTests struct {
	sync.Mutex
	kernel   kernel.Kernel
	byDevice map[verbs.Device]*selfTest
}

// testOf returns a device's test, which it starts if there is none or its failure has expired.
func testOf(d verbs.Device) *selfTest {
	selfTests.Lock()
	defer selfTests.Unlock()
	if k := kernel.Current(); k != selfTests.kernel {
		selfTests.kernel, selfTests.byDevice = k, map[verbs.Device]*selfTest{}
	}
	last := selfTests.byDevice[d]
	if last != nil && (!last.finished() || last.err == nil || time.Now().Before(last.expires)) {
		return last
	}
	t := &selfTest{done: make(chan struct{})}
	if last != nil && reason.KindOf(last.err) == reason.SelfTest {
		t.pause = min(max(2*last.pause, firstRetest), lastRetest/2)
	}
	selfTests.byDevice[d] = t
	go t.run(d)
	return t
}

func (t *selfTest) finished() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

func (t *selfTest) run(d verbs.Device) {
	defer close(t.done)
	ctx, cancel := context.WithTimeout(context.Background(), selfTestTimeout)
	defer cancel()
	c, err := d.OpenShared()
	if err == nil {
		t.caps, err = conformance.Probe(ctx, c)
		err = errors.Join(err, c.Release())
	}
	if err == nil {
		return
	}
	t.err, t.expires = classify(err), time.Now().Add(shortageRetest)
	if kind := reason.KindOf(t.err); kind == reason.Failed || kind == reason.Timeout {
		t.err = reason.New(reason.SelfTest, "%s failed its loopback self-test: %w (run doctor; the \"rdma\" network does not need this test)", d.Name, err)
		t.expires = time.Now().Add(max(2*t.pause, firstRetest))
	}
}

func (t *selfTest) wait(ctx context.Context, d verbs.Device) error {
	select {
	case <-t.done:
	case <-ctx.Done():
	}
	if !t.finished() {
		return reason.New(reason.SelfTest, "%s has not finished its self-test: %w (later connections will use its result)", d.Name, ctx.Err())
	}
	return t.err
}

// capabilities returns what the self-test saw working on a device. If the test
// fails and is not required, it returns what every such device can do.
func capabilities(ctx context.Context, d verbs.Device, required bool) (conformance.Capabilities, error) {
	t := testOf(d)
	least := conformance.Capabilities{WriteImm: !d.IWARP}
	if !required && t.pause > 0 && !t.finished() {
		return least, nil // it failed before, and may take seconds to fail again
	}
	switch err := t.wait(ctx, d); {
	case err == nil:
		return t.caps, nil
	case required || ctx.Err() != nil:
		return least, err
	default:
		return least, nil
	}
}

// SelfTest returns nil once some device of the host has passed its loopback test.
// The devices are tested side by side, and one that has passed is not tested again.
func SelfTest(ctx context.Context) error {
	list, err := hostDevices()
	if err != nil {
		return err
	}
	if anyPassed(list) {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan error, len(list))
	for _, d := range list {
		t := testOf(d)
		go func() { results <- t.wait(ctx, d) }()
	}
	for range list {
		if err = <-results; err == nil {
			break
		}
	}
	return err
}

func anyPassed(list []verbs.Device) bool {
	selfTests.Lock()
	defer selfTests.Unlock()
	for _, d := range list {
		if t := selfTests.byDevice[d]; t != nil && selfTests.kernel == kernel.Current() && t.finished() && t.err == nil {
			return true
		}
	}
	return false
}
