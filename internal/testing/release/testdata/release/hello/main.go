// Hello prints the file that package transport was compiled from, and then the name of each RDMA device.
package main

import (
	"fmt"
	"reflect"
	"runtime"

	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/verbs"
)

func main() {
	dial := reflect.ValueOf(transport.Dial).Pointer()
	file, _ := runtime.FuncForPC(dial).FileLine(dial)
	fmt.Println(file)
	devices, err := verbs.Devices()
	if err != nil {
		fmt.Println(err)
	}
	for _, d := range devices {
		fmt.Println(d.Name)
	}
}
