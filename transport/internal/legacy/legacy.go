//go:build linux

// Package legacy has the first release's handshakes, which choose a link in
// place of TCP and for life. They serve that release's peers, and socket paths,
// which have no TCP connection to attach a lane to.
package legacy

import "errors"

// ErrGreet means that the listener is of a later release, and wants to be dialed by TCP.
var ErrGreet = errors.New("the listener greets its dialers over TCP")

// ErrBacklog is how a listener's queue says that it is full.
var ErrBacklog = errors.New("the backlog is full")
