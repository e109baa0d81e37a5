//go:build linux

package main

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"strings"
	"syscall"
)

func needProgram(program, debianPackage string) error {
	if _, err := exec.LookPath(program); err != nil {
		return fmt.Errorf("%s is missing: apt-get install %s", program, debianPackage)
	}
	return nil
}

// debianVersion returns a function that asks the package manager for a version, since neither
// perftest's nor rsockets' programs print that of their release.
func debianVersion(name string) func() string {
	return func() string {
		version, err := exec.Command("dpkg-query", "-W", "-f", "${Version}", name).Output()
		if err != nil {
			return name + " of an unknown version"
		}
		return name + " " + strings.TrimSpace(string(version))
	}
}

// toolCommand runs another project's benchmark, which may spin for ever if it is left behind.
func toolCommand(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// freeAddress chooses a port for a tool, which cannot choose its own.
func (v *service) freeAddress() (netip.AddrPort, error) {
	l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(v.address))
	if err != nil {
		return netip.AddrPort{}, err
	}
	return netip.AddrPortFrom(v.address.Addr(), l.Addr().(*net.TCPAddr).AddrPort().Port()), l.Close()
}
