//go:build !linux

package pubsub

import (
	"context"
	"errors"
	"fmt"
)

var errNoShm = fmt.Errorf(`pubsub: %w: the network "shm" needs Linux (use "udp")`, errors.ErrUnsupported)

// These are never made, so their methods are never called.
type (
	logWriter struct{}
	logReader struct{}
)

func startLogWriter(string, *PublisherConfig) (*Publisher, error) { return nil, errNoShm }

func startLogReader(string, *SubscriberConfig, []string) (*Subscriber, error) { return nil, errNoShm }

func (*logWriter) publish(string, int, []byte, func([]byte) (int, error)) error { return errNoShm }
func (*logWriter) publishQuickly(string, []byte) bool                           { return false }
func (*logWriter) reclaim()                                                     {}
func (*logWriter) readSlots()                                                   {}
func (*logWriter) close()                                                       {}
func (*logReader) receive(context.Context, *Message) error                      { return errNoShm }
func (*logReader) close()                                                       {}
