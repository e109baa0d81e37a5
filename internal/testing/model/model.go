//go:build linux

// Package model is a software mlx5 card, with the kernel's uverbs and rdma_cm
// around it, for tests. Packages verbs, cm and transport run on it unchanged,
// on any Linux host and without privileges.
//
// The device is [DeviceName], with one RoCE port whose addresses are 127.0.0.1,
// 127.0.0.2 and ::1. It has RC, UC and UD queue pairs, SRQs and multicast. Like a
// card, it learns of work only from doorbells and mapped memory, and it refuses
// what the driver or the card would refuse.
//
// It runs in a process of its own, a second copy of the running program, so it
// adds no goroutines, allocations or CPU time to a test, and goes on working
// for a process that is stopped. Children that inherit the environment and
// import this package share their parent's model. With RINGLANE_MODEL_TRACE=1
// it prints the reason for each refusal and failed work request.
//
// It shows nothing about speed, memory barriers or write-combining, and was
// written from the kernel's source, not against a card. Messages move whole and
// in order, one at a time. Memory is counted as pinned but is not: unmapping it
// while the device needs it is a fault. Draining a send queue, path migration,
// memory windows and InfiniBand ports are left out.
//
// A Model's methods may be called concurrently. It replaces the kernel of the
// whole process, so only one can be in use at a time.
package model

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/model/device"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// DeviceName is the name of the model's device.
const DeviceName = wire.DeviceName

type (
	// Counters say what the device has done, for all processes together.
	Counters = wire.Counters
	// Live counts what exists now. It is the zero value when nothing is open.
	Live = wire.Live
)

const (
	addressEnv = "RINGLANE_MODEL"       // socket name and secret, for children
	serveEnv   = "RINGLANE_MODEL_SERVE" // the secret: this process is the model
	traceEnv   = "RINGLANE_MODEL_TRACE"

	listenerFD    = 3
	closePatience = 10 * time.Second
)

func init() {
	if secret, ok := os.LookupEnv(serveEnv); ok {
		serve(secret)
	}
	if address := os.Getenv(addressEnv); address != "" {
		c, err := connect(address)
		if err == nil {
			err = c.hello(address)
		}
		if err != nil {
			// Never fall through to the host's devices.
			c = &client{socket: -1, broken: fmt.Errorf("cannot reach the device model that %s names: %w", addressEnv, err)}
		}
		kernel.Use(c)
	}
}

// serve is the main function of the model's process.
func serve(secret string) {
	cfg := device.Config{Secret: secret}
	if os.Getenv(traceEnv) != "" {
		cfg.Trace = os.Stderr
	}
	if err := device.Serve(listenerFD, cfg); err != nil {
		fmt.Fprintln(os.Stderr, "model:", err)
		unix.Exit(1)
	}
	unix.Exit(0) // os.Exit would sleep for a second under the race detector
}

// A Model is a running device.
type Model struct {
	client  *client
	process *exec.Cmd
	restore func()
}

// Start is [New] for the length of one test, which fails if [Model.Close] does.
func Start(t testing.TB) *Model {
	t.Helper()
	m, err := New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := m.Close(); err != nil {
			t.Error(err)
		}
	})
	return m
}

// New starts a model, and makes it the kernel of this process and of children started from now on.
func New() (*Model, error) {
	secret := rand.Text()
	address := "@ringlane-model-" + rand.Text() + "," + secret
	m, err := launch(address, secret)
	if err != nil {
		return nil, fmt.Errorf("model: start: %w", err)
	}
	previous := os.Getenv(addressEnv)
	restoreKernel := kernel.Use(m.client)
	m.restore = func() {
		restoreKernel()
		_ = os.Setenv(addressEnv, previous) // a valid name and value
	}
	if err := errors.Join(m.client.hello(address), os.Setenv(addressEnv, address)); err != nil {
		return nil, errors.Join(fmt.Errorf("model: start: %w", err), m.Close())
	}
	return m, nil
}

// launch starts the model's process. It connects first, since the model ends
// with its first connection, and so with this process at the latest.
func launch(address, secret string) (*Model, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	listener := os.NewFile(uintptr(fd), "model listener")
	defer listener.Close()
	name, _, _ := strings.Cut(address, ",")
	if err := errors.Join(unix.Bind(fd, &unix.SockaddrUnix{Name: name}), unix.Listen(fd, unix.SOMAXCONN)); err != nil {
		return nil, err
	}
	c, err := connect(address)
	if err != nil {
		return nil, err
	}
	process := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{"mlx5-model"},
		Env:    append(os.Environ(), serveEnv+"="+secret, "GOMAXPROCS=1"),
		Stderr: os.Stderr, ExtraFiles: []*os.File{listener},
	}
	if err := process.Start(); err != nil {
		return nil, errors.Join(err, c.close())
	}
	return &Model{client: c, process: process}, nil
}

// Close ends the model and puts the previous kernel back. It returns the
// faults that [Model.Faults] has not, and an error if the model crashed.
func (m *Model) Close() error {
	// Package transport closes its process-wide channel in the background. If that
	// outlived the model, the next model's users would be given it.
	for deadline := time.Now().Add(closePatience); m.Counters().Live.CMChannels > 0 && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	faults := m.Faults()
	if err := m.client.close(); err != nil {
		return err
	}
	m.restore()
	if err := m.process.Wait(); err != nil {
		return fmt.Errorf("model: %w", err)
	}
	if len(faults) > 0 {
		return fmt.Errorf("model: the device was misused:\n%s", strings.Join(faults, "\n"))
	}
	return nil
}

// control makes a call that fails only if the model has ended, which Close reports.
func (m *Model) control(op wire.Op, arg uint64, out []byte) uint64 {
	value, _ := m.client.do(&call{op: op, args: [3]uint64{arg}, out: [2][]byte{out}})
	return value
}

// Counters returns the counts so far. They include every doorbell rung before the call.
func (m *Model) Counters() (c Counters) {
	m.control(wire.GetCounts, 0, abi.Bytes(&c))
	return c
}

// Faults returns, and forgets, what the device has seen that correct software
// never does: malformed queue entries, overfilled work queues, doorbells for
// the wrong queue, and memory unmapped while in use.
func (m *Model) Faults() []string {
	text := make([]byte, wire.MaxPacket*3/4)
	text = text[:m.control(wire.TakeFaults, 0, text)]
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
}

// SetLockedLimit limits the memory that each process may pin for regions and
// queues, as RLIMIT_MEMLOCK would. At first the limit is 0, which means none.
func (m *Model) SetLockedLimit(bytes int) { m.control(wire.SetLocked, uint64(bytes), nil) }

// Unplug removes the device. Its ids get a removal event, its contexts a fatal
// event, and commands on them fail from then on.
func (m *Model) Unplug() { m.control(wire.SetPresent, 0, nil) }

// Plug brings the device back, with a new index.
func (m *Model) Plug() { m.control(wire.SetPresent, 1, nil) }

// Cut loses every packet, with no event, until [Model.Mend]. Reliable requests
// fail when their retries run out; the connection manager's messages wait.
func (m *Model) Cut() { m.control(wire.SetCut, 1, nil) }

// Mend ends a [Model.Cut].
func (m *Model) Mend() { m.control(wire.SetCut, 0, nil) }

// Pid returns the id of the model's process, whose CPU time is the device's share.
func (m *Model) Pid() int { return m.process.Process.Pid }
