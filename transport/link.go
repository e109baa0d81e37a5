package transport

import (
	"errors"
	"strconv"

	"github.com/ringlane/ringlane/transport/internal/connect"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// A Link is what carries a connection's bytes. On a "tcp" network it can change
// during the connection's life.
type Link uint8

// The links.
const (
	LinkTCP  = Link(link.TCP)  // the kernel's TCP
	LinkSHM  = Link(link.SHM)  // memory shared by two processes on one host
	LinkRDMA = Link(link.RDMA) // RDMA writes into the peer's memory

	linkCount = Link(link.Kinds)
)

// String returns "tcp", "shm" or "rdma".
func (l Link) String() string {
	if l >= linkCount {
		return "link(" + strconv.Itoa(int(l)) + ")"
	}
	return link.Names[l]
}

// MarshalText returns the link's name.
func (l Link) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText sets the link from its name.
func (l *Link) UnmarshalText(text []byte) error {
	for kind, name := range link.Names {
		if name == string(text) {
			*l = Link(kind)
			return nil
		}
	}
	return invalid("unknown link %q", "use shm, rdma or tcp", text)
}

// A Reason is the class of a [LinkError] or of a [Move]. Later releases may add reasons.
type Reason string

// The reasons.
const (
	// ReasonDisabled: the options or RINGLANE_LINKS rule the link out.
	ReasonDisabled = Reason(reason.Disabled)
	// ReasonUnsupported: the system, the device or a dial option does not allow it.
	ReasonUnsupported = Reason(reason.Unsupported)
	// ReasonRoute: the link does not reach that address.
	ReasonRoute = Reason(reason.Route)
	// ReasonNoDevice: this host has no usable RDMA device.
	ReasonNoDevice = Reason(reason.NoDevice)
	// ReasonPermission: this process may not use the device or a system call.
	ReasonPermission = Reason(reason.Permission)
	// ReasonLockedMemory: this process may not pin enough memory.
	ReasonLockedMemory = Reason(reason.LockedMemory)
	// ReasonLimit: one side is out of descriptors, mappings, queue pairs or backlog.
	ReasonLimit = Reason(reason.Limit)
	// ReasonPeer: the peer does not offer the link.
	ReasonPeer = Reason(reason.Peer)
	// ReasonVersion: the peer speaks another version of the protocol.
	ReasonVersion = Reason(reason.Version)
	// ReasonUntrusted: what answered could not be shown to be the listener that TCP reached.
	ReasonUntrusted = Reason(reason.Untrusted)
	// ReasonTimeout: the peer did not answer in time.
	ReasonTimeout = Reason(reason.Timeout)
	// ReasonSelfTest: the RDMA device failed its loopback test.
	ReasonSelfTest = Reason(reason.SelfTest)
	// ReasonFailed: the link failed while in use, or for a cause not listed here.
	ReasonFailed = Reason(reason.Failed)
	// ReasonShort: recent connections to the address were short, so this one
	// stays on TCP until it is busy or a second old.
	ReasonShort = Reason(reason.Short)
	// ReasonEvicted: one end gave the link up, for a busier connection or for larger rings.
	ReasonEvicted = Reason(reason.Evicted)
	// ReasonStopped: one end stopped reading, so the connection moved to TCP's larger buffers.
	ReasonStopped = Reason(reason.Stopped)

	// ReasonGreeted: a new connection moved to a fast link that the listener had offered.
	ReasonGreeted = Reason(reason.Greeted)
	// ReasonBusy: the connection moved to a fast link because of its traffic.
	ReasonBusy = Reason(reason.Busy)
	// ReasonRetried: the connection returned to a fast link that it had lost.
	ReasonRetried = Reason(reason.Retried)
)

// A LinkError says why a link could not be used, and how to fix that.
type LinkError struct {
	Link   Link
	Reason Reason
	Err    error
}

func linkError(l Link, err error) *LinkError {
	return &LinkError{Link: l, Reason: Reason(reason.KindOf(err)), Err: err}
}

// linkErrors lists the failures, fastest link first.
func linkErrors(f connect.Failures) (errs []*LinkError) {
	for _, l := range [...]Link{LinkSHM, LinkRDMA} {
		if f[l] != nil {
			errs = append(errs, linkError(l, f[l]))
		}
	}
	return errs
}

func joinLinkErrors(parts []*LinkError) error {
	if len(parts) == 1 {
		return parts[0]
	}
	errs := make([]error, len(parts))
	for i, part := range parts {
		errs[i] = part
	}
	return errors.Join(errs...)
}

// Error returns the link's name, the cause and the fix.
func (e *LinkError) Error() string { return e.Link.String() + ": " + e.Err.Error() }

// Unwrap returns the cause.
func (e *LinkError) Unwrap() error { return e.Err }

// Timeout reports whether the peer failed to answer in time.
func (e *LinkError) Timeout() bool { return e.Reason == ReasonTimeout }
