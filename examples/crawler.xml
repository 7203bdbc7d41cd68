<mujoco model="crawler">
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint damping="0.3" armature="0.02"/>
    <!-- The robot's parts collide with the floor, and not with each other. -->
    <geom type="capsule" size="0.025" contype="1" conaffinity="0" rgba="0.85 0.5 0.15 1"/>
    <position kp="12" forcerange="-4 4" ctrlrange="-1 1"/>
  </default>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.8 0.8 0.8" rgb2="0.6 0.6 0.6" width="64" height="64"/>
    <material name="tiles" texture="tiles" texuniform="true"/>
  </asset>
  <worldbody>
    <light pos="0 0 3" directional="true"/>
    <!-- With its priority, the floor's friction is that of every contact. -->
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1" priority="1" material="tiles" rgba="1 1 1 1"/>
    <body name="torso" pos="0 0 0.2">
      <freejoint/>
      <camera name="side" mode="trackcom" pos="0 -1.3 0.5" xyaxes="1 0 0 0 0.4 1"/>
      <geom type="box" size="0.18 0.1 0.03" mass="2"/>
      <site name="imu"/>
      <body pos="0.15 0.13 0">
        <joint name="front_left" axis="0 1 0"/>
        <geom fromto="0 0 0 0 0 -0.15"/>
      </body>
      <body pos="0.15 -0.13 0">
        <joint name="front_right" axis="0 1 0"/>
        <geom fromto="0 0 0 0 0 -0.15"/>
      </body>
      <body pos="-0.15 0.13 0">
        <joint name="back_left" axis="0 1 0"/>
        <geom fromto="0 0 0 0 0 -0.15"/>
      </body>
      <body pos="-0.15 -0.13 0">
        <joint name="back_right" axis="0 1 0"/>
        <geom fromto="0 0 0 0 0 -0.15"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="front_left"/>
    <position joint="front_right"/>
    <position joint="back_left"/>
    <position joint="back_right"/>
  </actuator>
  <sensor>
    <framequat objtype="site" objname="imu"/>
    <gyro site="imu"/>
    <velocimeter site="imu"/>
  </sensor>
</mujoco>
