// Package reason classifies why a connection is not on a link, or has moved.
package reason

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
)

// Kind is a class of failure. The values are public, as transport.Reason.
type Kind string

// The kinds; transport.Reason documents them.
const (
	Disabled     Kind = "disabled"
	Unsupported  Kind = "unsupported"
	Route        Kind = "route"
	NoDevice     Kind = "no-device"
	Permission   Kind = "permission"
	LockedMemory Kind = "locked-memory"
	Limit        Kind = "limit"
	Peer         Kind = "peer"
	Version      Kind = "version"
	Untrusted    Kind = "untrusted"
	Timeout      Kind = "timeout"
	SelfTest     Kind = "self-test"
	Failed       Kind = "failed"
	Short        Kind = "short"
	Evicted      Kind = "evicted"
	Stopped      Kind = "stopped"
	Greeted      Kind = "greeted"
	Busy         Kind = "busy"
	Retried      Kind = "retried"
)

type classified struct {
	kind Kind
	error
}

func (c *classified) Unwrap() error { return c.error }

// New returns an error of the given kind, formatted as by [fmt.Errorf].
func New(kind Kind, format string, args ...any) error {
	return &classified{kind, fmt.Errorf(format, args...)}
}

// KindOf returns the kind that err was given, or else the one its cause implies.
func KindOf(err error) Kind {
	if c, ok := errors.AsType[*classified](err); ok {
		return c.kind
	}
	switch {
	case errors.Is(err, os.ErrPermission):
		return Permission
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, context.DeadlineExceeded):
		return Timeout
	case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE), errors.Is(err, syscall.ENOMEM),
		errors.Is(err, syscall.ENOBUFS), errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EAGAIN):
		return Limit
	}
	return Failed
}

// Syscall names the call that failed, and the cure where there is a usual one.
func Syscall(call string, err error) error {
	if errors.Is(err, syscall.EMFILE) {
		return fmt.Errorf("%s: %w (raise ulimit -n)", call, err)
	}
	return os.NewSyscallError(call, err)
}

// Commit returns the error for committing bytes that were not reserved.
func Commit(n, reserved int) error {
	return fmt.Errorf("commit of %d bytes with %d reserved: %w (call Reserve first; any other write ends its loan)", n, reserved, syscall.EINVAL)
}
