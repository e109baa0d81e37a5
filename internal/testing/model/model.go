//go:build linux

// Package model is a software mlx5 card, with the kernel's uverbs and rdma_cm
// around it, for tests. Packages verbs, cm and transport run on it unchanged,
// on any Linux host and without privileges.
//
// By default there is one device, [DeviceName], with one RoCE port whose addresses
// are 127.0.0.1, 127.0.0.2 and ::1. A [Machine] can have more, and give each its
// quirks. A device has RC, UC and UD queue pairs, SRQs and multicast. Like a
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
// memory windows and nearly all of InfiniBand are left out.
//
// A Model's methods may be called concurrently. It replaces the kernel of the
// whole process, so only one can be in use at a time.
package model

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/model/device"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// DeviceName is the name of the model's first device.
const DeviceName = wire.DeviceName

// IgnoresInline is a value for Card.MaxInline.
const IgnoresInline = wire.IgnoresInline

type (
	// Counters say what the device has done, for all processes together.
	Counters = wire.Counters
	// Live counts what exists now. It is the zero value when nothing is open.
	Live = wire.Live
	// A Machine describes what is modelled. The zero value is one ordinary card.
	Machine = wire.Machine
	// A Card describes one device. The zero value resembles a ConnectX-5.
	Card = wire.Card
	// A QP describes a queue pair.
	QP = wire.QP
)

const (
	addressEnv = "RINGLANE_MODEL"       // socket name and secret, for children
	serveEnv   = "RINGLANE_MODEL_SERVE" // the device.Config in JSON: this process is the model
	traceEnv   = "RINGLANE_MODEL_TRACE"

	listenerFD    = 3
	closePatience = 10 * time.Second
)

func init() {
	if config, ok := os.LookupEnv(serveEnv); ok {
		serve(config)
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
func serve(config string) {
	var cfg device.Config
	err := json.Unmarshal([]byte(config), &cfg)
	if os.Getenv(traceEnv) != "" {
		cfg.Trace = os.Stderr
	}
	if err == nil {
		err = device.Serve(listenerFD, cfg)
	}
	if err != nil {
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
	return StartWith(t, Machine{})
}

// StartWith is [Start] for a machine other than the default.
func StartWith(t testing.TB, machine Machine) *Model {
	t.Helper()
	m, err := start(machine)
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
func New() (*Model, error) { return start(Machine{}) }

func start(machine Machine) (*Model, error) {
	if len(machine.Cards) == 0 {
		machine.Cards = []Card{{}}
	}
	secret := rand.Text()
	address := "@ringlane-model-" + rand.Text() + "," + secret
	m, err := launch(address, device.Config{Secret: secret, Machine: machine})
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
func launch(address string, cfg device.Config) (*Model, error) {
	config, err := json.Marshal(cfg)
	if err != nil {
		return nil, err
	}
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
		Env:    append(os.Environ(), serveEnv+"="+string(config), "GOMAXPROCS=1"),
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

// Pid returns the id of the model's process, whose CPU time is the device's share.
func (m *Model) Pid() int { return m.process.Process.Pid }
