//go:build !linux

package side

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/transport"
)

// Only Linux has fast links, so elsewhere [Locate] always fails and no side
// channel is ever made. These declarations let callers compile.

//revive:disable:exported The Linux files have the comments.

type (
	Host   struct{ Place }
	Socket struct{}
	File   struct{}
	Domain struct{}
	Card   struct{ Name string }
	Memory struct {
		Bytes    []byte
		ReadOnly bool
	}
	Rail struct {
		ID      uint32
		Card    *Card
		Offered Key
	}
)

var errSystem = errors.ErrUnsupported

func (Place) Listen(RailConfig, []string) (*Host, error) { return nil, errSystem }

func (*Host) Invitation(bool) []byte      { return nil }
func (*Host) Await(context.Context) error { return errSystem }
func (*Host) Socket() *Socket             { return nil }
func (*Host) Rails() []*Rail              { return nil }
func (*Host) Fence(uint32)                {}
func (*Host) Close()                      {}

func (*Guest) Paths([]string) []Path                       { return nil }
func (*Guest) DialSocket(context.Context) (*Socket, error) { return nil, errSystem }
func (*Guest) DialRail(context.Context, Path, uint32, RailConfig) (*Rail, error) {
	return nil, errSystem
}

func (*Socket) SendFile(*File) error                               { return errSystem }
func (*Socket) ReceiveFile(time.Time, int, Sharing) (*File, error) { return nil, errSystem }
func (*Socket) Signal() error                                      { return errSystem }
func (*Socket) Await(time.Time) error                              { return errSystem }
func (*Socket) Close()                                             {}

func NewFile(string, int, Sharing) (*File, error) { return nil, errSystem }
func Private(size int) ([]byte, func(), error)    { return make([]byte, size), func() {}, nil }
func (*File) Prefault()                           {}
func (*File) Bytes() []byte                       { return nil }
func (*File) Word(int) *atomic.Uint64             { return nil }
func (*File) Close()                              {}

func (*Domain) Close()                         {}
func (*Memory) Pin(*Card, Access) (Key, error) { return Key{}, errSystem }
func (*Memory) Pinned(*Card, bool) (Key, bool) { return Key{}, false }
func (*Memory) Close()                         {}

func (*Rail) Err() error                           { return errSystem }
func (*Rail) Done() <-chan struct{}                { return nil }
func (*Rail) AwaitConnected(context.Context) error { return errSystem }
func (*Rail) Close()                               {}
func (*Rail) Room() int                            { return 0 }
func (*Rail) Read(_, _ Key, _ int)                 {}
func (*Rail) Write(_, _ Key, _ int)                {}
func (*Rail) Word(int) *atomic.Uint64              { return nil }
func (*Rail) PutWord(int)                          {}
func (*Rail) GetWord(int)                          {}
func (*Rail) Flush()                               {}
func (*Rail) Post()                                {}
func (*Rail) Poll() (int, error)                   { return 0, errSystem }
func (*Rail) Arm() bool                            { return false }
func (*Rail) Probe(context.Context) error          { return errSystem }

// A Spinner never spins here.
type Spinner struct{}

func NewSpinner(transport.WaitMode, func() bool) (*Spinner, error) { return new(Spinner), nil }
func (*Spinner) Spin() bool                                        { return false }
func (*Spinner) Close()                                            {}
