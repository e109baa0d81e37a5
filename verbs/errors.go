//go:build linux

package verbs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/verbs/provider"
)

// Errors match one of these with errors.Is, and the kernel's errno too if there
// was one. Their text says how to fix the cause.
var (
	// ErrNoDevice reports that the host lacks the device, or its device node.
	ErrNoDevice = errors.New("no RDMA device")
	// ErrPermission reports that the process may not open the device node.
	ErrPermission = errors.New("no permission to use the RDMA device")
	// ErrNoProvider reports a card that no provider in this program drives.
	ErrNoProvider = errors.New("no provider for the RDMA device")
	// ErrLockedMemory reports that memory could not be pinned.
	ErrLockedMemory = errors.New("too little locked memory")
	// ErrDeviceRemoved reports that the device failed or went away.
	ErrDeviceRemoved = errors.New("the RDMA device failed or was removed")
	// ErrInUse reports the closing of an object that others depend on.
	ErrInUse = errors.New("still in use")
	// ErrEventsLost reports that a [Subscription] was not read for too long.
	ErrEventsLost = errors.New("async events were lost")
	// ErrClosed reports the use of a closed object. It is os.ErrClosed.
	ErrClosed = os.ErrClosed
	// ErrInvalid reports a bad argument or request. It is EINVAL.
	ErrInvalid = provider.ErrInvalid
	// ErrQueueFull reports that a work queue has no room until completions are
	// polled. It is returned as it is, without allocating.
	ErrQueueFull = provider.ErrQueueFull
)

func invalid(op, format string, args ...any) error {
	return fmt.Errorf("verbs: %s: %w: %s", op, ErrInvalid, fmt.Sprintf(format, args...))
}

func closedError(kind string) error { return &useAfterCloseError{kind} }

// useAfterCloseError is ErrClosed without its talk of files.
type useAfterCloseError struct{ kind string }

func (e *useAfterCloseError) Error() string { return "verbs: use of a closed " + e.kind }
func (e *useAfterCloseError) Unwrap() error { return ErrClosed }

func noDevice(what string) error {
	return fmt.Errorf("verbs: %w%s (\"rdma link\" lists the devices; for Soft-RoCE on an ordinary card run "+
		"\"modprobe rdma_rxe; rdma link add rxe0 type rxe netdev eth0\" as root)", ErrNoDevice, what)
}

func openError(d Device, err error) error {
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("verbs: open %s: %w: %w (give this user read and write access to %s; a container needs the device passed in)",
			d.Name, ErrPermission, err, d.Node)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENXIO), errors.Is(err, unix.ENODEV):
		return fmt.Errorf("verbs: open %s: %w: %w (%s is missing or stale; run \"modprobe ib_uverbs\", or pass /dev/infiniband into the container)",
			d.Name, ErrNoDevice, err, d.Node)
	}
	return fmt.Errorf("verbs: open %s: %w", d.Name, withCure(err))
}

func withCure(err error) error {
	if errors.Is(err, unix.EMFILE) {
		return fmt.Errorf("%w (raise \"ulimit -n\")", err)
	}
	return err
}

func (c *Context) removedError() error {
	return fmt.Errorf("verbs: %s: %w (close everything made from it, and open it again once it is back)", c.device.Name, ErrDeviceRemoved)
}

// wrap describes a provider's failure.
func (c *Context) wrap(op string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.EIO) && c.gone():
		return fmt.Errorf("%w: %s: %w", c.removedError(), op, err)
	}
	return fmt.Errorf("verbs: %s on %s: %w", op, c.device.Name, withCure(err))
}

// wrapPinning is wrap for operations that pin memory. The kernel answers
// ENOMEM past the limit, and EPERM if the limit is zero (core/umem.c). A card
// that has run out of the kind of object answers ENOMEM too.
func (c *Context) wrapPinning(op, objects string, err error) error {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // cannot fail with these arguments
	if errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) && limit.Cur == 0 {
		cure := fmt.Sprintf("this process may pin %d KiB in all; raise \"ulimit -l\" or systemd's LimitMEMLOCK, or grant CAP_IPC_LOCK", limit.Cur>>10)
		if limit.Cur == unix.RLIM_INFINITY {
			cure = "there is no limit, so the host or the device is out of memory"
		}
		err = fmt.Errorf("%w, or the device has no more %s: %w (%s; \"rdma resource\" counts what is in use)", ErrLockedMemory, objects, err, cure)
	}
	return c.wrap(op, err)
}

// A bound is a caller's number and the range it must be in.
type bound struct {
	name            string
	value, min, max int
}

func checkBounds(op string, bounds ...bound) error {
	for _, b := range bounds {
		if b.value < b.min || b.value > b.max {
			return invalid(op, "%s is %d, and must be from %d to %d", b.name, b.value, b.min, b.max)
		}
	}
	return nil
}
