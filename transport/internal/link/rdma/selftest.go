//go:build linux

package rdma

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

// selfTestTimeout bounds the test of a device that completes nothing.
const selfTestTimeout = 10 * time.Second

var errNoDevice = reason.New(reason.NoDevice,
	"%w on this host (for Soft-RoCE on an ordinary card run: modprobe rdma_rxe rdma_ucm; rdma link add rxe0 type rxe netdev eth0)", verbs.ErrNoDevice)

// hostDevices returns the host's devices, or an error if there are none.
func hostDevices() ([]verbs.Device, error) {
	list, err := verbs.Devices()
	if err == nil && len(list) == 0 {
		err = errNoDevice
	}
	return list, err
}

// CheckHost returns an error if the host has no device at all.
func CheckHost() error {
	_, err := hostDevices()
	return classify(err)
}

// A selfTest is one run of the loopback test. A device that comes back after
// removal has a new index, and so is tested again.
type selfTest struct {
	done chan struct{}
	err  error
}

type deviceKey struct {
	guid  verbs.GUID
	index int
}

var selfTests struct {
	sync.Mutex
	byDevice map[deviceKey]*selfTest
}

// checkDevice returns why streams cannot run on a device, if so. Where a dial
// could have used TCP, the device must also pass its self-test, once per process.
func checkDevice(ctx context.Context, d verbs.Device, o Options) error {
	if d.IWARP {
		return reason.New(reason.Unsupported, "%w: %s is an iWARP device, which lacks the immediate data that streams need (use RoCE or InfiniBand)",
			errors.ErrUnsupported, d.Name)
	}
	if !o.Optional {
		return nil
	}
	key := deviceKey{d.GUID, d.Index}
	selfTests.Lock()
	t := selfTests.byDevice[key]
	if t == nil {
		t = &selfTest{done: make(chan struct{})}
		if selfTests.byDevice == nil {
			selfTests.byDevice = map[deviceKey]*selfTest{}
		}
		selfTests.byDevice[key] = t
		go t.run(d, key)
	}
	selfTests.Unlock()
	select {
	case <-t.done:
		return t.err
	case <-ctx.Done():
		return reason.New(reason.SelfTest, "%s has not finished its self-test: %w (later dials will use its result)", d.Name, ctx.Err())
	}
}

func (t *selfTest) run(d verbs.Device, key deviceKey) {
	defer close(t.done)
	ctx, cancel := context.WithTimeout(context.Background(), selfTestTimeout)
	defer cancel()
	c, err := d.OpenShared()
	if err == nil {
		err = errors.Join(conformance.SelfTest(ctx, c), c.Release())
	}
	if t.err = classify(err); err == nil {
		return
	}
	kind := reason.KindOf(t.err)
	if kind == reason.Failed || kind == reason.Timeout {
		t.err = reason.New(reason.SelfTest, "%s failed its loopback self-test: %w (run doctor; the \"rdma\" network skips this test)", d.Name, err)
	}
	// A shortage says nothing about the device. A real failure stands for a
	// while only, since its cause may be a port that was down.
	forget := func() {
		selfTests.Lock()
		defer selfTests.Unlock()
		delete(selfTests.byDevice, key)
	}
	if reason.KindOf(t.err) == reason.SelfTest {
		time.AfterFunc(silenceMemory, forget)
	} else {
		forget()
	}
}

// checkAnyDevice returns an error unless some device of the host is usable.
func checkAnyDevice(o Options) error {
	list, err := hostDevices()
	for _, d := range list {
		var c *verbs.Context
		if c, err = d.OpenShared(); err == nil {
			if err = errors.Join(checkDevice(context.Background(), d, o), c.Release()); err == nil {
				return nil
			}
		}
	}
	return err
}
