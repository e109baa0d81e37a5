//go:build linux

package cm

import (
	"errors"
	"fmt"
	"io/fs"
	"net"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/verbs"
)

// Errors to test for with errors.Is. The kernel's errno, where there was one,
// matches as well.
var (
	// ErrClosed reports the use of a closed id or channel. It is [net.ErrClosed].
	ErrClosed = net.ErrClosed

	// ErrNoDevice reports a host without RDMA, or an address or route that no
	// RDMA device serves. It is [verbs.ErrNoDevice].
	ErrNoDevice = verbs.ErrNoDevice

	// ErrPortInUse reports a port that another id holds. It always comes with EADDRINUSE.
	ErrPortInUse = errors.New("RDMA port in use")

	// ErrDeviceRemoved is what an id returns once its device has gone. It is
	// [verbs.ErrDeviceRemoved].
	ErrDeviceRemoved = verbs.ErrDeviceRemoved

	// ErrInHandler reports a call that waits for an event, made by a handler
	// that the event would have to wait for.
	ErrInHandler = errors.New("a handler may not wait for events of its own channel; use the Start form of the call, or another goroutine")
)

// explainedError is an error with a text of its own that matches several others.
type explainedError struct {
	text   string
	causes []error
}

func (e *explainedError) Error() string   { return e.text }
func (e *explainedError) Unwrap() []error { return e.causes }

// explain puts a cause and a cure to an errno.
func explain(text string, causes ...error) error { return &explainedError{text, causes} }

// invalid reports a caller's mistake, as EINVAL.
func invalid(format string, args ...any) error {
	return explain(fmt.Sprintf(format, args...), unix.EINVAL)
}

// opError names the operation that failed. It passes nil through.
func opError(op string, addr Addr, err error) error {
	switch {
	case err == nil:
		return nil
	case addr.IsValid():
		return fmt.Errorf("cm: %s %v: %w", op, addr, err)
	default:
		return fmt.Errorf("cm: %s: %w", op, err)
	}
}

func openError(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENODEV), errors.Is(err, unix.ENXIO):
		return explain("no RDMA connection manager: /dev/infiniband/rdma_cm is missing "+
			"(run `modprobe rdma_ucm`; give a container the devices in /dev/infiniband)", ErrNoDevice, err)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("/dev/infiniband/rdma_cm: %w (its usual mode is 0666; a container needs the device allowed)", err)
	default:
		return err
	}
}

// routeError explains a failure to bind or to resolve an address or a route.
func routeError(addr Addr, err error) error {
	switch {
	case errors.Is(err, ErrDeviceRemoved):
		return err
	case errors.Is(err, unix.ENODEV) && addr.isIB:
		return explain("no RDMA device has this GID; native addresses need InfiniBand, so use an IP address on RoCE", ErrNoDevice, err)
	case errors.Is(err, unix.ENODEV) && addr.ip.Addr().IsLoopback():
		return explain("no RDMA device serves the loopback interface; use the address of the device's own interface", ErrNoDevice, err)
	case errors.Is(err, unix.ENODEV):
		return explain("no RDMA device serves this address (see `rdma link`; "+
			"`rdma link add rxe0 type rxe netdev IFACE` adds a software one)", ErrNoDevice, err)
	case errors.Is(err, unix.ETIMEDOUT), errors.Is(err, unix.EHOSTUNREACH), errors.Is(err, unix.ENETUNREACH):
		return &UnreachableError{Err: err}
	default:
		return err
	}
}

// inOrder adds the cure to the bare EINVAL with which the kernel refuses a call
// that is out of sequence.
func inOrder(err error, cure string) error {
	if errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("%w (%s)", err, cure)
	}
	return err
}

func portInUse(err error) error {
	return explain("RDMA port in use; `rdma resource show cm_id` names its owner", ErrPortInUse, unix.EADDRINUSE, err)
}

// RejectError reports that the peer's program or its connection manager refused
// a connection. It matches ECONNREFUSED and its own Reason.
type RejectError struct {
	Reason RejectReason
	// PrivateData is what the peer passed to Reject, padded with zeros.
	PrivateData []byte
}

func (e *RejectError) Error() string {
	text := "connection rejected: " + e.Reason.Error()
	if cure, ok := rejectCures[e.Reason]; ok {
		text += " (" + cure + ")"
	}
	return text
}

// Unwrap returns the reason and ECONNREFUSED.
func (e *RejectError) Unwrap() []error { return []error{e.Reason, unix.ECONNREFUSED} }

// UnreachableError reports a peer that could not be found or did not answer, or
// a datagram service that could not be resolved.
type UnreachableError struct {
	// Err is an errno, or the [SIDRStatus] of the reply.
	Err error
	// PrivateData is what a datagram server passed to Reject, padded with zeros.
	PrivateData []byte
}

func (e *UnreachableError) Error() string {
	text := "peer unreachable: " + e.Err.Error()
	if errors.Is(e.Err, unix.ETIMEDOUT) || errors.Is(e.Err, unix.EHOSTUNREACH) || errors.Is(e.Err, unix.ENETUNREACH) {
		text += " (check that the host answers ping, has an RDMA device on that address and, for RoCE, lets UDP port 4791 in)"
	}
	return text
}

// Unwrap returns Err.
func (e *UnreachableError) Unwrap() error { return e.Err }

// SIDRStatus says why a datagram service was not resolved.
//
//nolint:errname // protocol codes keep the protocol's names
type SIDRStatus uint8

// The failures of service id resolution.
//
//nolint:errname // protocol codes keep the protocol's names
const (
	SIDRNoService SIDRStatus = iota + 1
	SIDRRejected
	SIDRNoQP
	SIDRRedirect
	SIDRUnsupportedVersion
)

func (s SIDRStatus) Error() string {
	switch s {
	case SIDRNoService:
		return "nothing listens on that port (check the port and the port space)"
	case SIDRRejected:
		return "the service refused"
	case SIDRNoQP:
		return "the service has no queue pair"
	case SIDRRedirect:
		return "the service has moved, and the kernel does not pass on where to"
	case SIDRUnsupportedVersion:
		return "the peer does not speak this version of the protocol"
	default:
		return fmt.Sprintf("SIDR status %d", uint8(s))
	}
}

// Is makes a missing or refusing service match ECONNREFUSED.
func (s SIDRStatus) Is(target error) bool {
	return target == unix.ECONNREFUSED && (s == SIDRNoService || s == SIDRRejected)
}
